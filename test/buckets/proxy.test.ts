// The signing proxy between a real S3 client and real MinIO.
import { randomBytes } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { request } from 'node:http';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { paginateListObjectsV2 } from '@aws-sdk/client-s3';
import { decode, encode } from 'dns-packet';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Uplink } from '../../gateway/uplink.ts';
import { BucketClient } from '../../host-agent/buckets/bucket-client.ts';
import { BucketProxy } from '../../host-agent/buckets/proxy.ts';
import { UploadTracker } from '../../host-agent/buckets/upload-tracker.ts';
import { ensureKeyFile, keyFileSecrets } from '../../shared/secrets/key-file.ts';
import { diskKey } from '../../shared/store/disks.ts';
import { Undo } from '../../shared/undo.ts';
import { MIB } from '../../shared/units.ts';
import { useWorlds } from '../billing/support.ts';
import { collect } from '../support/stack.ts';
import { INSTALL_TIMEOUT_MS } from '../support/tools.ts';
import { BUCKET, DOMAIN, listenOnLoopback, REGION, refuse, s3Client, startStore } from './support.ts';

const DISK = { disk_id: 'disk_1', name: 'data' };
const RW = { ...DISK, id: 'read-write', mount_path: '/rw', prefix: 'a&b/é/', read_only: false };
const RO = { ...DISK, id: 'read-only', mount_path: '/ro', prefix: 'shared/', read_only: true };
const newWorld = useWorlds();
const undo = new Undo();
const writes = new UploadTracker();
let mounts;
let store;
let host;
let port;
let proxy;
let client;
/** What the stand-in resolver gives for any name. */
let storeAddress = '127.0.0.1';

async function storeKeys() {
  const sealed_keys = await host.secrets.seal(JSON.stringify(store.minio.credentials), {
    purpose: 'disk',
    id: 'disk_1',
  });
  const config = { bucket: BUCKET, endpoint: `http://${DOMAIN}:${store.port}`, region: REGION };
  await host.table.put({ ...diskKey('owner', 'data'), id: 'disk_1', config, sealed_keys });
}

beforeAll(async () => {
  store = await startStore(undo);
  const resolver = createSocket('udp4').on('message', (query, from) => {
    const { id, questions } = decode(query);
    const answers = [{ name: questions[0].name, type: 'A', data: storeAddress }];
    resolver.send(encode({ type: 'response', id, questions, answers }), from.port, from.address);
  });
  await once(resolver.bind(0, '127.0.0.1'), 'listening');
  undo.add(() => resolver.close());
  const uplink = new Uplink({ ranges: { allow: ['127.0.0.1'] }, resolvers: [resolver.address()] });
  ensureKeyFile(join(store.dir, 'key'));
  host = { table: (await newWorld()).table, secrets: keyFileSecrets(join(store.dir, 'key')), uplink };
  await storeKeys();

  mounts = [RW, RO];
  const link = new BucketClient(host, 'owner', DISK);
  proxy = new BucketProxy({ mounts: () => mounts, use: () => ({ client: link, writes }), touch() {} });
  port = await listenOnLoopback(
    createServer((socket) => proxy.accept(socket)),
    undo,
  );
  client = s3Client(`http://127.0.0.1:${port}`, { accessKeyId: 'none', secretAccessKey: 'none' });
  undo.add(() => [client.destroy(), proxy.cutAll(), link.close()]);
  for (const key of ['secret', 'a&b/secret', 'a&b/é-sibling', 'shared/readme']) await store.put(key, key);
}, INSTALL_TIMEOUT_MS);
afterEach(() => {
  store.intercept = undefined;
  mounts = [RW, RO];
  writes.takeFailures();
});
afterAll(() => undo.run());

const send = (name, input) => client[name]({ Bucket: RW.id, ...input });

/** A request exactly as written. */
async function raw(method, path, headers = {}, body = undefined) {
  const [answer] = await once(
    request({ host: '127.0.0.1', port, method, path, headers, agent: false }).end(body),
    'response',
  );
  return { status: answer.statusCode, body: await text(answer) };
}

test('a mount is a bucket of its own, whatever its keys are called', async () => {
  const names = ['.hidden', 'a b+c', 'dir/%2F%', 'dir/<&>"\'', 'q?x=1#y', "x/(*)!~'", '日本語/😀'];
  for (const Key of names) await send('putObject', { Key, Body: Key, Metadata: { mode: '33188' } });
  expect(await store.keys(RW.prefix)).toEqual(names.map((name) => RW.prefix + name));
  for (const Key of names) {
    await send('copyObject', { Key: 'copy', CopySource: `${RW.id}/${encodeURIComponent(Key)}` });
    const { Body, Metadata } = await send('getObject', { Key: 'copy' });
    expect([await Body.transformToString(), Metadata]).toEqual([Key, { mode: '33188' }]);
  }
  await send('deleteObject', { Key: 'copy' });

  const pages = await collect(paginateListObjectsV2({ client, pageSize: 2 }, { Bucket: RW.id }));
  expect(pages.flatMap(({ Contents }) => Contents.map(({ Key }) => Key))).toEqual(names);
  const first = await send('listObjects', { Delimiter: '/', MaxKeys: 3 });
  expect(first).toMatchObject({ Name: RW.id, Prefix: '', CommonPrefixes: [{ Prefix: 'dir/' }] });
  expect((await send('listObjects', { Delimiter: '/', Marker: first.NextMarker })).Contents).toMatchObject([
    { Key: names[4] },
  ]);
  expect((await send('listObjectsV2', { Prefix: '.h' })).Contents).toMatchObject([{ Key: '.hidden' }]);

  const { Deleted } = await send('deleteObjects', {
    Delete: { Objects: [...names, 'secret'].map((Key) => ({ Key })) },
  });
  expect(Deleted.map(({ Key }) => Key)).toEqual([...names, 'secret']);
  expect(await store.keys()).toEqual(['a&b/secret', 'a&b/é-sibling', 'secret', 'shared/readme']);
});

test('an upload in parts works, and its id is good for no other key', async () => {
  const part = randomBytes(5 * MIB);
  await send('putObject', { Key: 'tail', Body: '0123456789' });
  const { UploadId, Key } = await send('createMultipartUpload', { Key: 'whole' });
  const one = await send('uploadPart', { Key, UploadId, PartNumber: 1, Body: part });
  const source = { CopySource: `${RW.id}/tail`, CopySourceRange: 'bytes=2-4' };
  const two = await send('uploadPartCopy', { Key, UploadId, PartNumber: 2, ...source });
  expect((await send('listParts', { Key, UploadId })).Parts).toHaveLength(2);
  const Parts = [one, two.CopyPartResult].map(({ ETag }, index) => ({ ETag, PartNumber: index + 1 }));
  const done = await send('completeMultipartUpload', { Key, UploadId, MultipartUpload: { Parts } });
  expect(done).toMatchObject({ Bucket: RW.id, Key: 'whole', Location: '' });
  expect((await store.get(`${RW.prefix}whole`)).equals(Buffer.concat([part, Buffer.from('234')]))).toBe(true);
  expect(await (await send('getObject', { Key, Range: 'bytes=-2' })).Body.transformToString()).toBe('34');

  const foreign = await store.s3.createMultipartUpload({ Bucket: BUCKET, Key: 'secret' });
  const stolen = send('uploadPart', { Key: 'secret', UploadId: foreign.UploadId, PartNumber: 1, Body: 'x' });
  await expect(stolen).rejects.toMatchObject({ name: 'NoSuchUpload' });
});

test('what would leave the prefix, change a read-only mount or touch a setting never reaches the store', async () => {
  const climbs = [
    '../secret',
    '%2e%2e/secret',
    '..%2fsecret',
    'x/../../secret',
    '..%5csecret',
    '%252e%252e%252fsecret',
    '%20..%20/secret',
    '/secret',
    'x//y',
    './x',
    'x%00',
    '%c0%ae%c0%ae/secret',
  ];
  const deletion = (object) => `<Delete><Object><Key>fine</Key></Object><Object>${object}</Object></Delete>`;
  const copy = (source, query = '') => ['PUT', `/read-write/x${query}`, { 'x-amz-copy-source': source }];
  const cases = [
    ...climbs.flatMap((key) => [
      ...['GET', 'HEAD', 'PUT', 'DELETE'].map((method) => [method, `/read-write/${key}`]),
      ['POST', `/read-write/${key}?uploads`],
      ['GET', `/read-write?prefix=${key}/`],
      copy(`/read-write/${key}`),
      copy(`read-write/${key}`, '?partNumber=1&uploadId=u'),
    ]),
    ...[`/${BUCKET}/secret`, '/read-only/readme', '/read-write', '/read-write/x?versionId=1', ''].map((source) =>
      copy(source),
    ),
    ...[
      '<Key>../secret</Key>',
      '<Key>&#46;&#x2e;/secret</Key>',
      '<Key><![CDATA[../secret]]></Key>',
      '<Key></Key>',
      '<Key>a</Key><Key>../secret</Key>',
      '<Key>a</Key><VersionId>1</VersionId>',
    ].map((object) => ['POST', '/read-write?delete', {}, deletion(object)]),
    ...['/', `/${BUCKET}/secret`, '/read-write/../owned/secret', `http://${DOMAIN}/read-write/x`].map((path) => [
      'GET',
      path,
    ]),
    ...['acl', 'policy', 'versions', 'uploads', 'location', 'prefix=a&prefix=b', '%61cl'].map((query) => [
      'GET',
      `/read-write?${query}`,
    ]),
    ...['acl', 'tagging', 'retention', 'versionId=1', 'partNumber=1&uploadId=../u'].map((query) => [
      'PUT',
      `/read-write/x?${query}`,
    ]),
    ...['PUT', 'DELETE', 'POST'].map((method) => [method, '/read-write']),
    ...['acl', 'grant-read', 'object-lock-mode', 'website-redirect-location'].map((name) => [
      'PUT',
      '/read-write/x',
      { [`x-amz-${name}`]: 'public-read' },
    ]),
    ['PUT', '/read-only/readme', {}, 'x'],
    ['PUT', '/read-only/x', { 'x-amz-copy-source': '/read-only/readme' }],
    ['DELETE', '/read-only/readme'],
    ['POST', '/read-only/x?uploads'],
    ['POST', '/read-only?delete', {}, deletion('<Key>readme</Key>')],
  ];
  store.requests.length = 0;
  for (const asked of cases) expect([400, 403], JSON.stringify(asked)).toContain((await raw(...asked)).status);
  expect(store.requests).toEqual([]);
  expect(await raw('GET', '/read-only/readme')).toEqual({ status: 200, body: 'shared/readme' });
});

test("neither a store's errors nor a listing from outside the prefix reach the guest", async () => {
  store.intercept = ({ headers }, response) =>
    response
      .writeHead(403)
      .end(`<Error><Code>SignatureDoesNotMatch</Code><Message>${headers.authorization}</Message></Error>`);
  const refused = await raw('GET', '/read-write/x');
  expect(refused.body).toContain('<Code>SignatureDoesNotMatch</Code>');
  expect(refused.body).not.toContain(store.credentials.access_key);

  store.intercept = (_incoming, response) =>
    response.end('<ListBucketResult><Contents><Key>secret</Key></Contents></ListBucketResult>');
  expect(await raw('GET', '/read-write')).toEqual({ status: 502, body: expect.not.stringContaining('secret') });
  store.intercept = (_incoming, response) => response.end(Buffer.alloc(5 * MIB, ' '));
  expect((await raw('GET', '/read-write')).status).toBe(503);
});

test('a failed upload is remembered until that file is written, even if it failed under a 200', async () => {
  store.intercept = (incoming, response) => refuse(incoming, response, 200, 'InternalError');
  for (const name of ['one', 'two%0A']) {
    expect((await raw('PUT', `/read-write/${name}`, { 'x-amz-copy-source': '/read-write/x' })).status).toBe(503);
  }
  store.intercept = undefined;
  await raw('PUT', '/read-write/one', {}, 'x');
  expect(writes.takeFailures()).toBe('/rw/two  did not reach the bucket: the store answered 500 InternalError.');
  expect(writes.takeFailures()).toBeUndefined();
});

test('a detach cuts a download that is under way, and pipelining ends a connection', async () => {
  store.intercept = (_incoming, response) => response.writeHead(200, { 'content-length': 9 }).write('part') ?? true;
  const { Body } = await send('getObject', { Key: 'slow' });
  mounts = [RO];
  proxy.review();
  await expect(Body.transformToString()).rejects.toThrow();

  const socket = connect(port, '127.0.0.1');
  socket.write('GET /read-only/slow HTTP/1.1\r\nHost: x\r\n\r\n'.repeat(3));
  await expect(text(socket)).rejects.toMatchObject({ code: 'ECONNRESET' });
});

test('new keys are taken up as soon as the store refuses the old, and a cut upload is asked for again', async () => {
  for (const asked of [
    ['GET', '/read-only/readme'],
    ['PUT', '/read-write/x', {}, randomBytes(MIB)],
  ]) {
    await store.replaceKeys();
    expect((await raw('GET', '/read-only/readme')).status).toBe(403);
    await storeKeys();
    if (asked[0] === 'PUT') expect([200, 503]).toContain((await raw(...asked)).status);
    expect((await raw(...asked)).status).toBe(200);
  }
});

test('keys in hand outlast an outage of the table, and not the deletion of their disk', async () => {
  let get = (key) => host.table.get(key);
  const flaky = { ...host, table: { get: (key) => get(key) } };
  const link = new BucketClient(flaky, 'owner', DISK);
  undo.add(() => link.close());
  await link.probe('');
  const refusedOnce = async () => {
    store.intercept = (incoming, response) => refuse(incoming, response, 403, 'AccessDenied');
    await expect(link.probe('')).rejects.toThrow();
    store.intercept = undefined;
  };
  get = () => Promise.reject(new Error('arn:of:the:platform'));
  await refusedOnce();
  await link.probe('');
  await expect(new BucketClient(flaky, 'owner', DISK).probe('')).rejects.toThrow("could not read the disk's keys");
  get = async () => undefined;
  await refusedOnce();
  await expect(link.probe('')).rejects.toThrow('The disk was deleted.');
});

test('a name that comes to mean a refused address is not dialled', async () => {
  let connections = 0;
  const decoy = createServer((socket) => socket.destroy(void connections++));
  await once(decoy.listen(store.port, '127.0.0.2'), 'listening');
  undo.add(() => decoy.close());
  storeAddress = '127.0.0.2';
  await expect(new BucketClient(host, 'owner', DISK).probe('')).rejects.toThrow('config.endpoint is refused');
  expect(connections).toBe(0);
});
