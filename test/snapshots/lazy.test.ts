import { randomUUID } from 'node:crypto';
import { readdirSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test, vi } from 'vitest';
import { fetchManifest } from '../../shared/snapshots/fetch-manifest.ts';
import { manifestKey, packKey } from '../../shared/snapshots/keys.ts';
import { KIB, MIB, PAGE_BYTES } from '../../shared/units.ts';
import { letters, noise, PATIENCE, pause, readAll, seal, sha256, useWorld } from './support.ts';

const world = useWorld();
const DATA_AT = 8 * MIB;
const data = noise('data', 12 * MIB);
const memory = letters('memory', 4 * MIB);
const hot = Array.from({ length: 32 }, (_, n) => [n * 128 * KIB, n * 128 * KIB + 8 * KIB]);
let loaded = '';

async function makeSnapshot(host, lineage, content = data.subarray(0, MIB)) {
  const volume = await host.boot(lineage);
  await volume.disk.write(DATA_AT, content);
  const { ref } = await pause(volume, lineage);
  await host.store.detach(lineage);
  return ref;
}

async function expectData(volume, bytes = data.length) {
  expect(sha256(await readAll(volume.disk, bytes, DATA_AT))).toBe(sha256(data.subarray(0, bytes)));
}

function filesUnder(dir) {
  const paths = readdirSync(dir, { recursive: true }).map((name) => join(dir, name));
  return paths.filter((path) => statSync(path).isFile());
}

/** Restores the loaded snapshot and waits for its first burst. */
async function woken(host) {
  const volume = await host.restore('v', loaded);
  await readAll(volume.files.restore.state);
  await volume.files.restore.memory.prefetch(volume.files.restore.memory.workingSet());
  return volume;
}

beforeAll(async () => {
  const host = await world.host();
  const volume = await host.boot('v');
  await volume.disk.write(DATA_AT, data);
  volume.recordWorkingSet(hot);
  loaded = (await pause(volume, 'loaded', [[0, memory]])).ref;
  await host.close();
});

describe('a restore on another host', () => {
  test('returns before any pack has arrived, and fetches the scattered working set in one request', async () => {
    const host = await world.host();
    let open = () => {};
    const gate = new Promise((resolve) => {
      open = resolve;
    });
    host.bucket.intercept = ({ range }, send) => (range ? gate.then(send) : send());
    const volume = await host.restore('v', loaded);
    open();
    await vi.waitFor(() => expect(volume.stats().missingBytes).toBe(16.5 * MIB - 32 * 8 * KIB), PATIENCE);

    for (const [start, end] of hot) {
      expect((await readAll(volume.files.restore.memory, end - start, start)).equals(memory.subarray(start, end))).toBe(
        true,
      );
    }
    expect(volume.stats().misses).toBe(0);
    // One for the device state and one for memory. A hedge repeats a range.
    expect(new Set(host.bucket.reads.flatMap(({ range }) => (range ? String(range) : []))).size).toBe(2);
  });

  test('reads ahead of a miss', async () => {
    const volume = await woken(await world.host());
    const { missingBytes, misses } = volume.stats();
    await expectData(volume, PAGE_BYTES);
    await vi.waitFor(() => expect(volume.stats().missingBytes).toBeLessThan(missingBytes - 2 * MIB), PATIENCE);
    await expectData(volume, 2 * MIB);
    expect(volume.stats().misses).toBe(misses + 1);
  });

  test('fills the rest in, memory first, and then needs no bucket', async () => {
    const host = await world.host({ fillBytesPerSecond: 500 * MIB, fillDelayMs: 0 });
    const missingAtDiskFetch = [];
    const volume = await host.restore('v', loaded);
    host.bucket.intercept = ({ key }, send) => {
      if (key.endsWith('-1')) missingAtDiskFetch.push(volume.files.restore.memory.missingBytes());
      return send();
    };
    await vi.waitFor(() => expect(volume.stats().missingBytes).toBe(0), PATIENCE);
    expect(new Set(missingAtDiskFetch)).toEqual(new Set([0]));

    host.bucket.intercept = () => Promise.reject(new Error('away'));
    await expectData(volume);
    expect(sha256(await readAll(volume.files.restore.memory, memory.length))).toBe(sha256(memory));
  });

  test('paused half-filled, it downloads nothing and loses nothing', async () => {
    const host = await world.host();
    const volume = await woken(host);
    const before = volume.stats().missingBytes;
    const page = noise('page', PAGE_BYTES);
    host.bucket.requests = [];
    await volume.disk.write(DATA_AT + data.length - PAGE_BYTES, page);
    const { ref, uploadedBytes } = await pause(volume, 'loaded', [[3 * MIB + 64 * KIB, page]]);

    expect(before).toBeGreaterThan(data.length);
    expect(host.bucket.reads).toEqual([]);
    expect(uploadedBytes).toBeLessThan(32 * KIB);
    const next = await (await world.host()).restore('v', ref);
    await expectData(next, data.length - PAGE_BYTES);
    expect(await readAll(next.files.restore.memory, PAGE_BYTES, 3 * MIB + 64 * KIB)).toEqual(page);
  });

  test('remembers what the guest read from disk just after it woke', async () => {
    const host = await world.host();
    // The window is a few seconds long, which a busy machine could overrun.
    const clock = vi.spyOn(performance, 'now').mockReturnValue(performance.now());
    const volume = await host.restore('v', loaded);
    await expectData(volume, 2 * PAGE_BYTES).finally(() => clock.mockRestore());
    const manifest = await fetchManifest(world.bucket, (await pause(volume, 'loaded')).ref);
    expect(manifest.images.disk.workingSet).toEqual([{ page: DATA_AT / PAGE_BYTES, pages: 2, age: 0 }]);
    expect(manifest.images.memory.workingSet).toHaveLength(hot.length);
  });
});

describe('a bucket that misbehaves', () => {
  test('a request that hangs is overtaken by a second one, and then aborted', async () => {
    const host = await world.host();
    const volume = await woken(host);
    const hanging = new Map();
    host.bucket.intercept = ({ key, range, signal }, send) => {
      if (hanging.has(key + range)) return send();
      hanging.set(key + range, signal);
      return new Promise((_, reject) => signal.addEventListener('abort', () => reject(signal.reason)));
    };
    await expectData(volume, PAGE_BYTES);
    expect([...hanging.values()][0].aborted).toBe(true);
    expect(volume.stats().problem).toBeUndefined();
  });

  test('bytes damaged on the way are fetched again', async () => {
    const host = await world.host();
    const seen = new Set();
    host.bucket.intercept = async ({ key, range }, send) => {
      const bytes = await send();
      if (!seen.has(key + range)) bytes[bytes.length >> 1] ^= 1;
      seen.add(key + range);
      return bytes;
    };
    const volume = await host.restore('v', loaded);
    await expectData(volume, MIB);
    expect(volume.stats().problem).toBeUndefined();
  });

  test.each([
    ['changed', /fails its checksum/, (key, bytes) => world.bucket.put(key, bytes.fill(7, 9000, 9100))],
    ['cut short', /cut short/, (key, bytes) => world.bucket.put(key, bytes.subarray(0, 1000))],
    ['deleted', /not in the bucket/, (key) => world.bucket.delete([key])],
  ])('a pack that is %s fails its reads and is reported', async (_how, why, damage) => {
    const ref = await makeSnapshot(await world.host(), randomUUID());
    const key = packKey(`${ref}-0`);
    const intact = await world.bucket.get(key);
    await damage(key, Buffer.from(intact));
    const volume = await (await world.host()).restore('v', ref);

    await expect(readAll(volume.disk, MIB, DATA_AT)).rejects.toMatchObject({ code: 'snapshot_damaged' });
    expect(volume.stats().problem).toMatch(why);
    expect(await readAll(volume.disk, 100)).toEqual(world.rootImage.subarray(0, 100));
    await world.bucket.put(key, intact);
    await vi.waitFor(() => expectData(volume, MIB), PATIENCE);
  });

  test('a manifest that is damaged, absent or out of reach fails the attach, which leaves nothing', async () => {
    const host = await world.host();
    await world.bucket.put(manifestKey('loaded/cut'), (await world.bucket.get(manifestKey(loaded))).subarray(0, 500));
    await expect(host.restore('v', 'loaded/cut')).rejects.toMatchObject({ code: 'snapshot_damaged' });
    await expect(host.restore('v', 'loaded/absent')).rejects.toMatchObject({ code: 'snapshot_damaged' });
    host.bucket.intercept = () => Promise.reject(new Error('away'));
    await expect(host.restore('v', loaded)).rejects.toMatchObject({ code: 'unavailable' });
    expect([host.store.list(), filesUnder(host.dir)]).toEqual([[], []]);

    host.bucket.intercept = (_request, send) => send();
    await expectData(await host.restore('v', loaded), PAGE_BYTES);
  });
});

describe('an upload', () => {
  test('sends no zeros and nothing unchanged, and its manifest comes last', async () => {
    const host = await world.host();
    const volume = await host.boot('v');
    const save = async () => {
      await volume.disk.write(DATA_AT, Buffer.concat([data.subarray(0, MIB), Buffer.alloc(8 * MIB)]));
      return pause(volume, 'same', [[0, memory.subarray(0, MIB)]]);
    };
    const first = await save();
    const puts = host.bucket.requests.filter(({ method }) => method === 'put');
    const second = await save();

    expect(puts.map(({ key }) => key)).toEqual([packKey(`${first.ref}-0`), manifestKey(first.ref)]);
    expect(first.uploadedBytes).toBe(puts[0].bytes + puts[1].bytes);
    expect(first.storedBytes).toBe(puts[0].bytes);
    expect(second.uploadedBytes).toBeLessThan(2 * KIB);
    expect(second.storedBytes).toBe(first.storedBytes);
  });

  test('cites the image for memory that was read from it, unless a single byte differs', async () => {
    const volume = await (await world.host()).boot('v');
    const cached = await readAll(volume.disk, MIB / 2);
    cached[50] ^= 1;
    const { ref, storedBytes } = await pause(volume, 'cached', [[MIB, cached]]);
    expect(storedBytes).toBeGreaterThan(PAGE_BYTES);
    expect(storedBytes).toBeLessThan(2 * PAGE_BYTES);
    const { files } = await (await world.host()).restore('v', ref);
    expect(sha256(await readAll(files.restore.memory, cached.length, MIB))).toBe(sha256(cached));
  });

  test('has a manifest that does not grow with the number of pauses', async () => {
    const volume = await (await world.host()).boot('v');
    const sizes = new Set();
    for (let n = 0; n < 30; n++) {
      await volume.disk.write(DATA_AT, noise(n, 64 * KIB));
      const { ref } = await pause(volume, 'cycles', [[0, noise(-n, 64 * KIB)]]);
      sizes.add((await world.bucket.head(manifestKey(ref))).bytes);
    }
    expect(sizes.size).toBe(1);
  });

  test('that waits for its turn is ended by a detach', async () => {
    const host = await world.host();
    let open = () => {};
    const gate = new Promise((resolve) => {
      open = resolve;
    });
    host.bucket.intercept = ({ method }, send) => (method === 'put' ? gate.then(send) : send());
    const uploads = [];
    for (const name of 'abcdef') {
      const volume = await host.boot(name);
      uploads.push(
        volume.upload(await seal(volume), `turns/${name}`).then(
          () => name,
          (error) => error.code,
        ),
      );
    }
    await host.store.detach('f');
    open();
    expect(await Promise.all(uploads)).toEqual([...'abcde', 'wrong_state']);
  });
});

describe('the cache', () => {
  test('serves a restore on the same host without a request, also after a restart', async () => {
    let host = await world.host({ seedDirs: [world.seedDir] });
    const ref = await makeSnapshot(host, 'home');
    for (let start = 0; start < 2; start++) {
      const volume = await host.restore('v', ref);
      await expectData(volume, MIB);
      await readAll(volume.files.restore.state);
      expect(host.bucket.reads).toEqual([]);
      await host.store.detach('v');
      await host.close();
      host = await world.host({ dir: host.dir, seedDirs: [world.seedDir] });
    }
  });

  test.each([
    ['overwritten', (path) => writeFileSync(path, Buffer.alloc(statSync(path).size))],
    ['cut short', (path) => truncateSync(path, 100)],
    ['removed', (path) => rmSync(path)],
  ])('whose files were %s in a crash is just a miss', async (_how, damage) => {
    const host = await world.host();
    const ref = await makeSnapshot(host, randomUUID());
    await host.close();
    for (const path of filesUnder(join(host.dir, 'cache'))) damage(path);
    await expectData(await (await world.host({ dir: host.dir })).restore('v', ref), MIB);
  });

  test('evicts the least recently used past its cap, and never what a volume uses', async () => {
    const host = await world.host({ cacheCapBytes: 3.6 * MIB, seedDirs: [world.seedDir] });
    const volume = await host.restore('v', await makeSnapshot(host, 'lru-a'));
    for (const lineage of ['lru-b', 'lru-c', 'lru-d']) await makeSnapshot(host, lineage);
    await host.store.evict('waits-for-removals');
    const packs = filesUnder(host.dir).flatMap((path) => /(lru-.)\/raw/.exec(path)?.[1] ?? []);
    expect(packs.sort()).toEqual(['lru-a', 'lru-c', 'lru-d']);
    await expectData(volume, MIB);
    expect(host.bucket.reads).toEqual([]);
  });

  test('gives up a lineage or some of its packs when asked, once no volume uses them', async () => {
    const host = await world.host({ seedDirs: [world.seedDir] });
    const ref = await makeSnapshot(host, 'gone');
    await host.restore('v', ref);
    await host.store.evict('gone');
    expect(filesUnder(join(host.dir, 'cache'))).toHaveLength(2);
    await host.store.detach('v');
    await host.store.evict('gone', [`${ref}-0`]);
    expect(filesUnder(host.dir)).toEqual([expect.stringContaining('manifests')]);
    await host.store.evict('gone');
    expect([host.store.cachedLineages(), readdirSync(join(host.dir, 'cache/v1'))]).toEqual([[], []]);
  });
});

test('bad requests are refused by name, and change nothing', async () => {
  const host = await world.host();
  const volume = await host.restore('v', loaded);
  const id = await seal(volume);
  const unsaved = await volume.beginCapture();
  const refusals = [
    [() => host.restore('../v', loaded), 'invalid_request', /name of a volume/],
    [() => host.restore('w', '../../etc/passwd'), 'invalid_request', /does not name a snapshot/],
    [() => host.restore('w', loaded, MIB), 'invalid_request', /The disk must be/],
    [() => host.restore('w', world.root), 'invalid_request', /can only be booted/],
    [() => host.restore('v', loaded), 'conflict', /attached already/],
    [() => host.store.volume('w'), 'not_found', /no volume w/],
    [() => volume.growDisk(MIB), 'invalid_request', /The disk must be/],
    [() => volume.sealCapture(99, []), 'not_found', /Capture 99/],
    [() => volume.sealCapture(unsaved.id, []), 'invalid_request', /device state/],
    [() => volume.upload(unsaved.id, 'loaded/new'), 'not_found', /not sealed/],
    [() => volume.upload(id, loaded), 'conflict', /exists already/],
    [() => volume.upload(id, 'stranger/new'), 'invalid_request', /cannot build on lineage loaded/],
    [() => volume.commit('loaded/never'), 'conflict', /not an upload/],
  ];
  for (const [call, code, message] of refusals) {
    await expect(call()).rejects.toMatchObject({ code, message: expect.stringMatching(message) });
  }
  writeFileSync(unsaved.statePath, 'state');
  await expect(volume.sealCapture(unsaved.id, [[0, PAGE_BYTES]])).rejects.toThrow(/not whole pages of the saved/);
  expect(host.store.list()).toEqual([{ volume: 'v', committed: loaded, sealedCaptureId: id }]);
});
