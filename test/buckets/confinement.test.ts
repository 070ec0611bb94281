import { posix } from 'node:path';
import { unescape as percentDecode } from 'node:querystring';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { documentFor } from '../../host-agent/buckets/replies.ts';
import { Denial, deletionOf, parseRequest } from '../../host-agent/buckets/requests.ts';
import { addressOf, regionOf } from '../../shared/buckets/store.ts';
import { blocksOf, element, textOf } from '../../shared/buckets/xml.ts';

const MOUNT = { id: 'm', prefix: 'in/side/', read_only: false };
const RUNS = { seed: 8, numRuns: 4000 };
const PIECES = ['.', '..', '/', '\\', 'a', '%2e', '%2f', '%5c', '%25', '2e', '2f', '%20', '&#46;', '&#x2f;', '?', '&'];
const names = fc.array(fc.constantFrom(...PIECES), { minLength: 1, maxLength: 8 }).map((pieces) => pieces.join(''));

/** Where the most careless of stores would take a key to be. */
function landing(key) {
  const segments = percentDecode(key).split(/[/\\]/);
  return posix.normalize(`${segments.map((name) => name.trim()).join('/')}/`);
}

test.each([
  ['a key', (name) => parseRequest([MOUNT], { method: 'GET', url: `/m/a${name}`, headers: {} }).request.key],
  [
    'a listing',
    (name) =>
      `${parseRequest([MOUNT], { method: 'GET', url: `/m?prefix=${name}`, headers: {} }).request.query.prefix}x`,
  ],
  [
    'a copy source',
    (name) =>
      parseRequest([MOUNT], { method: 'PUT', url: '/m/a', headers: { 'x-amz-copy-source': `/m/${name}` } }).request
        .source,
  ],
  ['a deletion', (name) => textOf(deletionOf(MOUNT, `<Object><Key>${name}</Key></Object>`).body.toString(), 'Key')],
])('%s is denied, or stays inside the prefix', (_what, keyFor) => {
  const seen = { allowed: 0, denied: 0 };
  const property = fc.property(names, (name) => {
    try {
      expect(landing(keyFor(name))).toMatch(/^in\/side\//);
      seen.allowed++;
    } catch (error) {
      if (!(error instanceof Denial)) throw error;
      seen.denied++;
    }
  });
  fc.assert(property, RUNS);
  expect(Math.min(seen.allowed, seen.denied)).toBeGreaterThan(RUNS.numRuns / 10);
});

test('any key comes back from a listing as it went in', () => {
  const property = fc.property(fc.string({ unit: 'binary', minLength: 1 }), fc.string(), (name, folder) => {
    const prefix = `${folder}/`;
    const listing = documentFor({ ...MOUNT, prefix }, `<Contents>${element('Key', prefix + name)}</Contents>`);
    expect(blocksOf(listing, 'Contents').map((object) => textOf(object, 'Key'))).toEqual([name]);
  });
  fc.assert(property, RUNS);
});

test.each([
  ['https://s3.eu-west-2.amazonaws.com', 'data', 'data.s3.eu-west-2.amazonaws.com:443 eu-west-2'],
  ['https://s3.us-gov-east-1.amazonaws.com/', 'my.data', 's3.us-gov-east-1.amazonaws.com:443/my.data us-gov-east-1'],
  ['http://minio:9000', 'data', 'minio:9000/data us-east-1'],
  ['http://[::1]/storage/s3', 'data', '::1:80/storage/s3/data us-east-1'],
])('%s has the bucket %s at %s', (endpoint, bucket, expected) => {
  const { host, port, path } = addressOf({ endpoint, bucket });
  expect(`${host}:${port}${path} ${regionOf({ endpoint })}`).toBe(expected);
});
