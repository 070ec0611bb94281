// Registration and attachment through the API, on a real table and real MinIO, with no host.

import { createServer } from 'node:http';
import { connect } from 'node:net';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { AssumeRoleCommand, STSClient } from '@aws-sdk/client-sts';
import { afterAll, afterEach, beforeAll, beforeEach, expect, test, vi } from 'vitest';
import { BucketClient } from '../../host-agent/buckets/bucket-client.ts';
import { sleep } from '../../shared/async.ts';
import { element } from '../../shared/buckets/xml.ts';
import { splice } from '../../shared/network/splice.ts';
import { MOUNTS_MAX } from '../../shared/protocols/guest/protocol.ts';
import { ensureKeyFile, keyFileSecrets } from '../../shared/secrets/key-file.ts';
import { diskKey } from '../../shared/store/disks.ts';
import { changeSandbox, getSandbox } from '../../shared/store/sandboxes.ts';
import { Undo } from '../../shared/undo.ts';
import { stallingAfter, useWorlds } from '../billing/support.ts';
import { storedEdit } from '../support/stored-edit.ts';
import { freePort, INSTALL_TIMEOUT_MS } from '../support/tools.ts';
import { BUCKET, DOMAIN, listenOnLoopback, REGION, refuse, startStore } from './support.ts';

const newWorld = useWorlds();
const undo = new Undo();
let store;
let world;
let operator;

beforeAll(async () => {
  store = await startStore(undo);
  ensureKeyFile(join(store.dir, 'key'));
}, INSTALL_TIMEOUT_MS);
beforeEach(async () => {
  vi.stubEnv('TORPOR_LOCAL_STORES', '1');
  world = await newWorld();
  world.services.secrets = keyFileSecrets(join(store.dir, 'key'));
  operator = await world.operator();
});
afterEach(() => {
  vi.unstubAllEnvs();
  store.intercept = undefined;
});
afterAll(() => undo.run());

const register = ({ config, credentials, ...more } = {}, as = operator) =>
  as.answer('POST', '/v1/disks', {
    name: 'data',
    kind: 's3',
    config: { ...store.config, ...config },
    credentials: credentials?.role_arn ? credentials : { ...store.credentials, ...credentials },
    ...more,
  });
const complaint = async (...args) => {
  const { status, data } = await register(...args);
  return `${status} ${data.message}`;
};

test('a disk is found by id and by name, by its own account alone, and never shows its keys', async () => {
  const { data: disk } = await register();
  expect(disk).toEqual({
    id: expect.stringMatching(/^disk_[0-9A-Z]{26}$/),
    name: 'data',
    kind: 's3',
    config: store.config,
    created_at: expect.any(String),
  });
  expect(await operator.call('GET', `/v1/disks/${disk.id}`)).toEqual(disk);
  expect((await operator.call('GET', '/v1/disks')).data).toEqual([disk]);
  expect((await register()).status).toBe(409);
  const stored = JSON.stringify(await world.table.get(diskKey(operator.id, 'data')));
  for (const key of Object.values(store.credentials)) expect(stored).not.toContain(key);

  const stranger = await world.account();
  const { id } = await world.sandbox(stranger);
  for (const ref of [disk.id, 'data']) {
    const calls = [
      ['GET', `/v1/disks/${ref}`],
      ['PATCH', `/v1/disks/${ref}`, { credentials: store.credentials }],
      ['DELETE', `/v1/disks/${ref}`],
      ['POST', `/v1/sandboxes/${id}/disks`, { disk_id: ref, mount_path: '/m' }],
      ['POST', `/v1/sandboxes/${id}/copies`, { disk_id: ref, direction: 'in', path: '/m' }],
      ['POST', '/v1/sandboxes', { shape: 's-1vcpu-256mb', disks: [{ disk_id: ref, mount_path: '/m' }] }],
    ];
    for (const call of calls) expect((await stranger.answer(...call)).data.message).toBe('There is no such disk.');
  }
});

test('registration names the setting at fault, and stores nothing', async () => {
  const page = await listenOnLoopback(
    createServer((_request, response) => response.end('<html>secret page')),
    undo,
  );
  const at = (port, scheme = 'http') => ({ config: { endpoint: `${scheme}://127.0.0.1:${port}` } });
  const cases = [
    [{ credentials: { access_key: 'nobody' } }, 'credentials.access_key is not a key that the store knows.'],
    [{ credentials: { secret_key: 'wrong' } }, 'credentials.secret_key is wrong for that access key.'],
    [{ config: { region: 'us-west-2' } }, `config.region is wrong: the bucket is in ${REGION}, not us-west-2.`],
    [{ config: { bucket: 'absent' } }, 'config.bucket does not exist: the store has no absent.'],
    [at(await freePort()), 'config.endpoint cannot be reached at 127.0.0.1: nothing listens there.'],
    [at(page), 'config.endpoint is not an S3 store: its answer is no listing.'],
    [at(store.port, 'https'), 'config.endpoint cannot be reached at 127.0.0.1: it does not speak TLS.'],
    [
      { config: { endpoint: store.tlsEndpoint } },
      'config.endpoint cannot be reached at 127.0.0.1: self-signed certificate',
    ],
    [{ config: { endpoint: `http://a:b@127.0.0.1:${store.port}` } }, 'config.endpoint must be an http'],
    [{ sub_path: 'a/../b' }, 'sub_path must not contain "." or "..".'],
    [{ credentials: { secret_key: undefined } }, 'credentials must have access_key and secret_key'],
  ];
  for (const [fields, message] of cases) expect(await complaint(fields)).toContain(`400 ${message}`);
  expect((await operator.call('GET', '/v1/disks')).data).toEqual([]);
});

test('keys that reach one folder register with a sub_path, and a failed rotation keeps them', async () => {
  store.intercept = (incoming, response) =>
    !incoming.url.includes('prefix=mine%2F') && refuse(incoming, response, 403, 'AccessDenied');
  expect(await complaint()).toContain('give it as sub_path');
  expect((await register({ sub_path: '/mine/' })).data.sub_path).toBe('mine');
  const before = await world.table.get(diskKey(operator.id, 'data'));
  const credentials = { ...store.credentials, secret_key: 'wrong' };
  expect((await operator.answer('PATCH', '/v1/disks/data', { credentials })).status).toBe(400);
  expect(await world.table.get(diskKey(operator.id, 'data'))).toEqual(before);

  const { id } = await world.sandbox(operator);
  await operator.call('POST', `/v1/sandboxes/${id}/disks`, { disk_id: 'data', mount_path: '/m', sub_path: 'part' });
  expect((await getSandbox(world.table, id)).mounts[0].prefix).toBe('mine/part/');
});

test('only the local operator may name this machine, and a redirect is not followed', async () => {
  const account = await world.account();
  const refused = '400 config.endpoint is refused: its address is not one that this deployment may contact.';
  vi.stubEnv('TORPOR_EGRESS_NAMESPACE', '');
  store.requests.length = 0;
  for (const host of ['127.0.0.1', 'localhost', '2130706433', '0x7f.1', '[::ffff:127.0.0.1]']) {
    expect(await complaint({ config: { endpoint: `http://${host}:${store.port}` } }, account)).toBe(refused);
  }
  vi.stubEnv('TORPOR_LOCAL_STORES', '');
  expect(await complaint()).toBe(refused);
  expect(store.requests).toEqual([]);

  vi.stubEnv('TORPOR_EGRESS_ALLOW', '127.0.0.1');
  store.intercept = (_incoming, response) => response.writeHead(307, { location: store.config.endpoint }).end();
  expect(await complaint({}, account)).toContain('it answered 307');
  expect(store.requests).toHaveLength(1);
  store.intercept = undefined;
  expect((await register({}, account)).status).toBe(200);
});

test('attachments are checked, and repeating one is harmless', async () => {
  await register();
  const path = `/v1/sandboxes/${(await world.sandbox(operator)).id}/disks`;
  const attach = async (mount_path, more) =>
    (await operator.answer('POST', path, { disk_id: 'data', mount_path, ...more })).status;
  for (const bad of [
    '/',
    '//etc/',
    '/proc/x',
    '/run/torpor/tools',
    'mnt',
    '/mnt/../etc',
    '/a\nb',
    `/${'a'.repeat(512)}`,
  ]) {
    expect(await attach(bad), bad).toBe(400);
  }
  for (const sub_path of ['..', 'a/./b', 'a//b', '-o', 'a\\b', ' .. '])
    expect(await attach('/m', { sub_path }), sub_path).toBe(400);
  expect([await attach('/m/0'), await attach('/m//0/')]).toEqual([200, 200]);
  expect([await attach('/m/0', { read_only: true }), await attach('/m'), await attach('/m/0/in')]).toEqual([
    409, 409, 409,
  ]);
  for (let index = 1; index < MOUNTS_MAX; index++) expect(await attach(`/m/${index}`)).toBe(200);
  expect(await attach('/more')).toBe(409);
  expect((await operator.call('GET', path)).data.map(({ mount_status }) => mount_status)).toEqual(
    Array(MOUNTS_MAX).fill('pending'),
  );
  expect((await operator.answer('DELETE', `${path}/data?mount_path=/m`)).status).toBe(404);
  expect((await operator.answer('DELETE', `${path}/data`)).status).toBe(400);

  const twice = Array(2).fill({ disk_id: 'data', mount_path: '/m' });
  const { data } = await operator.answer('POST', '/v1/sandboxes', { shape: 's-1vcpu-256mb', disks: twice });
  expect(data.message).toBe('disks.1.mount_path repeats or overlaps /m.');
});

test('a disk is kept while any path of a living sandbox has it', async () => {
  await register();
  const [one, other] = [await world.sandbox(operator), await world.sandbox(operator)];
  for (const [{ id }, mount_path] of [
    [one, '/a'],
    [one, '/b'],
    [other, '/a'],
  ]) {
    await operator.call('POST', `/v1/sandboxes/${id}/disks`, { disk_id: 'data', mount_path });
  }
  for (const status of ['destroying', 'destroyed']) {
    await changeSandbox(world.table, await getSandbox(world.table, other.id), (item) => storedEdit(item, { status }));
  }
  for (const path of ['/a', '/b']) {
    expect((await operator.answer('DELETE', '/v1/disks/data')).data.sandbox_id).toBe(one.id);
    await operator.call('DELETE', `/v1/sandboxes/${one.id}/disks/data?mount_path=${path}`);
  }
  expect(await operator.call('DELETE', '/v1/disks/data')).toEqual({ deleted: true });
});

test('a mount that its pause left unflushed is detached only by force, also if the pause is under way', async () => {
  await register();
  const sandbox = await world.sandbox(operator);
  const path = `/v1/sandboxes/${sandbox.id}/disks`;
  const edit = async (fields) =>
    changeSandbox(world.table, await getSandbox(world.table, sandbox.id), (item) => storedEdit(item, fields));
  const detach = (query) => operator.answer('DELETE', `${path}/data?mount_path=${query}`);
  for (const mount_path of ['/a', '/b']) await operator.call('POST', path, { disk_id: 'data', mount_path });
  await world.start(sandbox, Date.now());
  const { mounts } = await edit({ status: 'pausing', unsaved: true });
  const early = detach('/a');
  await sleep(300);
  const problem = '/a/log is open for writing.';
  await edit({ status: 'paused', owner: undefined, unsaved: false, unflushed: { [mounts[0].id]: problem } });
  for (const answer of [await early, await detach('/a')]) {
    expect(answer).toMatchObject({ status: 409, data: { message: expect.stringContaining(problem) } });
  }
  expect((await detach('/b')).data).toEqual({ detached: true });
  expect((await detach('/a&force=true')).data).toEqual({ detached: true, flush_error: problem });
});

test('wherever an attach and a delete overtake each other, exactly one of them wins', async () => {
  const { table } = world;
  const attaching = (id, name) => ['POST', `/v1/sandboxes/${id}/disks`, { disk_id: name, mount_path: '/m' }];
  const deleting = (_id, name) => ['DELETE', `/v1/disks/${name}`];
  const winners = new Set();
  for (const [slow, fast] of [
    [attaching, deleting],
    [deleting, attaching],
  ]) {
    for (let calls = 0, overtaken = true; overtaken; calls++) {
      const name = `${slow.name}-${calls}`;
      await register({ name });
      const { id } = await world.sandbox(operator);
      const stalling = stallingAfter(table, calls);
      // A request takes its table as it begins.
      world.services.table = stalling.table;
      const first = operator.answer(...slow(id, name));
      overtaken = await Promise.race([stalling.stalled.then(() => true), first.then(() => false)]);
      world.services.table = table;
      await operator.answer(...fast(id, name));
      stalling.release();
      await first;
      const attached = (await getSandbox(table, id)).mounts?.length === 1;
      expect((await table.get(diskKey(operator.id, name))) !== undefined, name).toBe(attached);
      winners.add(attached);
    }
  }
  expect(winners.size).toBe(2);
});

test('a role stands in for keys, if it demands the external id of this account', async () => {
  const [guarded, open] = ['guarded', 'open'].map((name) => `arn:aws:iam::123456789012:role/${name}`);
  expect(await complaint({ credentials: { role_arn: guarded } })).toContain('409 This deployment takes no roles');

  // MinIO issues real session keys under the session's policy, but knows no trust policies. This adds them.
  const minio = new STSClient({ endpoint: store.minio.endpoint, region: REGION, credentials: store.minio.credentials });
  const sts = createServer(async (incoming, response) => {
    const asked = Object.fromEntries(new URLSearchParams(await text(incoming)));
    if (asked.RoleArn === guarded && asked.ExternalId !== `torpor-${operator.id}`) {
      return response.writeHead(403).end('<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>');
    }
    const { Version, Statement } = JSON.parse(asked.Policy);
    const Policy = JSON.stringify({
      Version,
      Statement: Statement.filter(({ Action }) => Action[0].startsWith('s3:')),
    });
    const { Credentials } = await minio.send(new AssumeRoleCommand({ ...asked, DurationSeconds: 900, Policy }));
    const fields = ['AccessKeyId', 'SecretAccessKey', 'SessionToken'].map((name) => element(name, Credentials[name]));
    const result = `<AssumeRoleResult><Credentials>${fields.join('')}</Credentials></AssumeRoleResult>`;
    response.end(`<AssumeRoleResponse>${result}</AssumeRoleResponse>`);
  });
  undo.add(() => minio.destroy());
  vi.stubEnv('AWS_REGION', REGION);
  vi.stubEnv('TORPOR_STS_ENDPOINT', `http://127.0.0.1:${await listenOnLoopback(sts, undo)}`);
  vi.stubEnv('TORPOR_DISK_ROLE_PRINCIPALS', 'arn:aws:iam::210987654321:root');

  const { external_id } = await operator.call('GET', '/v1/disk-trust');
  expect(await complaint({ credentials: { role_arn: open } })).toContain(`${external_id}, and with no other`);
  expect(await complaint({ credentials: { role_arn: guarded } }, await world.account())).toContain(
    '400 credentials.role_arn',
  );
  const { data: disk } = await register({ credentials: { role_arn: guarded } });
  expect(disk.role_arn).toBe(guarded);

  const link = new BucketClient(world.services, operator.id, { disk_id: disk.id, name: 'data' });
  const ask = (request) => link.send({ ...request, signal: new AbortController().signal });
  (await ask({ method: 'PUT', key: 'by-role', body: Buffer.from('signed') })).resume();
  expect(await store.text('by-role')).toBe('signed');
  await expect(ask({ method: 'GET', query: { policy: '' } })).rejects.toMatchObject({ code: 'AccessDenied' });
  link.close();
});

test("the check goes through the operator's proxy, which is not asked for an internal name", async () => {
  const asked = [];
  const proxy = createServer().on('connect', ({ url, headers }, socket) => {
    asked.push(`${url} ${headers['proxy-authorization']}`);
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    splice(socket, connect(store.port, '127.0.0.1'));
  });
  vi.stubEnv('TORPOR_EGRESS_PROXY', `http://a:b@127.0.0.1:${await listenOnLoopback(proxy, undo)}`);
  vi.stubEnv('TORPOR_EGRESS_RESOLVER', 'proxy');
  const account = await world.account();
  const config = { endpoint: `http://${DOMAIN}`, use_path_style: false };
  expect(await complaint({ config }, account)).toContain('config.endpoint is refused');
  vi.stubEnv('TORPOR_EGRESS_NAMESPACE', '');
  expect(await complaint({ config: { endpoint: 'http://store.internal' } }, account)).toContain('is refused');
  expect((await register({ config }, account)).status).toBe(200);
  expect(asked).toEqual([`${BUCKET}.${DOMAIN}:80 Basic ${btoa('a:b')}`]);
});
