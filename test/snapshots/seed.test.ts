import { randomUUID } from 'node:crypto';
import { open, readdir, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { exportSnapshot, importFile, publishSeed } from '../../host-agent/bases/seed.ts';
import { entryPath } from '../../shared/protocols/storage/cache-layout.ts';
import { manifestKey } from '../../shared/snapshots/keys.ts';
import { GIB, MIB, PAGE_BYTES } from '../../shared/units.ts';
import { noise, pause, readAll, sha256, useWorld, WatchedBucket } from './support.ts';

const world = useWorld();
const IMAGE_BYTES = 10 * GIB;
const DATA_AT = 5 * GIB + 100;

async function sparseImage(data) {
  const path = join(world.dir, randomUUID());
  const file = await open(path, 'w');
  await file.truncate(IMAGE_BYTES);
  await file.write(data, 0, data.length, DATA_AT);
  await file.close();
  return { seedDir: world.seedDir, path, sha256: sha256(data) };
}

async function expectImage(host, from, data) {
  const cold = { memoryBytes: MIB, assets: world.assets };
  const { disk } = await host.store.attach({ volume: 'v', from, diskBytes: IMAGE_BYTES, cold });
  expect(sha256(await readAll(disk, data.length + 10, DATA_AT - 10))).toBe(
    sha256(Buffer.concat([Buffer.alloc(10), data])),
  );
}

test('an image imported by several callers at once is one seed, which serves before it is published', async () => {
  const data = noise('image', 9 * MIB);
  const request = await sparseImage(data);
  const [ref, ...others] = await Promise.all([1, 2, 3].map(() => importFile(request)));
  expect([...others, await importFile({ ...request, path: '/absent' })]).toEqual([ref, ref, ref]);
  expect(await readdir(world.seedDir)).toEqual(['v1']);
  const seeded = await world.host({ seedDirs: [join(world.dir, 'absent'), world.seedDir] });
  await expectImage(seeded, ref, data);
  expect([seeded.bucket.requests, seeded.store.cachedLineages()]).toEqual([[], []]);

  await Promise.all([1, 2].map(() => publishSeed({ seedDir: world.seedDir, bucket: world.bucket, ref })));
  await expectImage(await world.host(), ref, data);
  const bucket = new WatchedBucket(world.s3.address, world.bucket.name);
  await publishSeed({ seedDir: world.seedDir, bucket, ref });
  bucket.close();
  expect(bucket.requests).toEqual([]);
});

test('a damaged seed is read from the bucket instead, and is not published', async () => {
  const data = noise('damaged', MIB);
  const ref = await importFile(await sparseImage(data));
  const seed = { seedDir: world.seedDir, bucket: world.bucket, ref };
  const packPath = entryPath(world.seedDir, 'packs', `${ref}-0`);
  const pack = await readFile(packPath);
  await writeFile(packPath, Buffer.from(pack).fill(0, 9000, 9100));
  await expect(publishSeed(seed)).rejects.toMatchObject({ code: 'snapshot_damaged' });
  expect(await world.bucket.head(manifestKey(ref))).toBeUndefined();

  await writeFile(packPath, pack);
  await publishSeed(seed);
  await writeFile(entryPath(world.seedDir, 'raw', `${ref}-0`), Buffer.alloc(2 * MIB));
  await expectImage(await world.host({ seedDirs: [world.seedDir] }), ref, data);
});

test('an exported base serves another stack, and can be published to its bucket', async () => {
  const memory = noise('base', 50 * PAGE_BYTES);
  const { ref } = await pause(await (await world.host()).boot('v'), 'base-1', [[0, memory]]);
  await Promise.all([1, 2].map(() => exportSnapshot({ seedDir: world.seedDir, bucket: world.bucket, ref })));
  const keys = [];
  for await (const { key } of world.bucket.list('lineages/base-1/')) keys.push(key);
  await world.bucket.delete(keys);

  const expectBase = async (host) =>
    expect(sha256(await readAll((await host.restore('v', ref)).files.restore.memory, memory.length))).toBe(
      sha256(memory),
    );
  await expectBase(await world.host({ seedDirs: [world.seedDir] }));
  await publishSeed({ seedDir: world.seedDir, bucket: world.bucket, ref });
  await expectBase(await world.host());
});

test('the bucket client reads ranges, lists in pages and deletes', async () => {
  const { bucket } = world;
  const keys = ['a', 'b', 'c', 'd', 'e'].map((name) => `plain/${name}`);
  await bucket.ensure();
  for (const key of keys) await bucket.put(key, Buffer.from(key));
  const listed = [];
  for await (const object of bucket.list('plain/', 2)) listed.push(object);
  expect(listed).toEqual(keys.map((key) => ({ key, bytes: 7, modifiedAt: expect.any(Date) })));

  const ranges = await Promise.all(
    [
      [1, 3],
      [5, 99],
      [50, 99],
    ].map((range) => bucket.getRange('plain/a', range)),
  );
  expect(ranges.map(String)).toEqual(['la', '/a', '']);
  await expect(bucket.get('plain/a', AbortSignal.abort())).rejects.toMatchObject({ name: 'AbortError' });
  await bucket.delete([...keys, 'plain/absent']);
  expect([await bucket.get('plain/a'), await bucket.head('plain/e')]).toEqual([undefined, undefined]);
});
