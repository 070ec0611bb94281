import { expect, onTestFinished, test, vi } from 'vitest';
import { fetchManifest } from '../../shared/snapshots/fetch-manifest.ts';
import { HOUR_MS, MIB, PAGE_BYTES } from '../../shared/units.ts';
import { DecompressionQueue } from '../../storage-server/decompression-queue.ts';
import { noise, PATIENCE, pause, readAll, useWorld } from './support.ts';

const world = useWorld();

function pageOf(wordAt) {
  return Buffer.from(BigUint64Array.from({ length: PAGE_BYTES / 8 }, (_, index) => wordAt(BigInt(index))).buffer);
}

const PAGES = {
  slab: pageOf((index) => 0xffff888001230000n + 64n * index),
  pageTable: pageOf((index) => 0x8000000001000067n + (index << 12n)),
  heap: pageOf((index) => 0x7f1234560000n + 16n * index),
  text: Buffer.alloc(PAGE_BYTES, 'Some words in a file. '),
  noise: noise('download', PAGE_BYTES),
};
const offsetOf = (name) => (Object.keys(PAGES).indexOf(name) + 1) * 4 * MIB;
const changes = Object.entries(PAGES).map(([name, page]) => [offsetOf(name), page]);
const rangeOf = (name) => [offsetOf(name), offsetOf(name) + PAGE_BYTES];

async function workingSetOf(ref) {
  const { workingSet } = (await fetchManifest(world.bucket, ref)).images.memory;
  return Object.keys(PAGES).filter((name) => workingSet.some(({ page }) => page * PAGE_BYTES === offsetOf(name)));
}

test("a guest's changed structures arrive unasked, and a guess that a wake does not need is dropped", async () => {
  const { ref } = await pause(await (await world.host()).boot('v'), 'guessed', changes);
  expect(await workingSetOf(ref)).toEqual(['slab', 'pageTable', 'heap']);

  const volume = await (await world.host()).restore('v', ref);
  const { memory } = volume.files.restore;
  await vi.waitFor(() => expect(memory.missingBytes()).toBe(2 * PAGE_BYTES), PATIENCE);
  expect(await readAll(memory, PAGE_BYTES, offsetOf('slab'))).toEqual(PAGES.slab);
  expect(volume.stats().misses).toBe(0);

  volume.recordWorkingSet([rangeOf('slab')]);
  expect(await workingSetOf((await pause(volume, 'guessed')).ref)).toEqual(['slab']);
});

test('a guess is downloaded at once, and unpacked when it is read or after a while', async () => {
  const slabs = Array.from({ length: 64 }, (_, n) => [
    n * 2 * PAGE_BYTES,
    pageOf((index) => 0xffff888001230000n + 64n * index + BigInt(n)),
  ]);
  const { ref } = await pause(await (await world.host()).boot('v'), 'deferred', slabs);
  const host = await world.host();
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
  onTestFinished(() => vi.useRealTimers());
  const { memory } = (await host.restore('v', ref)).files.restore;
  await memory.guess(memory.workingSet('predicted'));
  host.bucket.intercept = () => Promise.reject(new Error('away'));
  expect(memory.missingBytes()).toBe(64 * PAGE_BYTES);
  expect(await readAll(memory, PAGE_BYTES)).toEqual(slabs[0][1]);
  expect(memory.missingBytes()).toBe(32 * PAGE_BYTES);
  vi.advanceTimersByTime(5000);
  vi.useRealTimers();
  await vi.waitFor(() => expect(memory.missingBytes()).toBe(0), PATIENCE);
});

test('noise that was written just after a wake stays out of the working set until a wake only reads it', async () => {
  const writer = await (await world.host()).boot('v');
  writer.recordWorkingSet([rangeOf('text'), rangeOf('noise')]);
  const { ref } = await pause(writer, 'noisy', changes.slice(3));
  expect(await workingSetOf(ref)).toEqual(['text']);

  const reader = await (await world.host()).restore('v', ref);
  reader.recordWorkingSet([rangeOf('noise')]);
  expect(await workingSetOf((await pause(reader, 'noisy')).ref)).toEqual(['text', 'noise']);
});

test('a guest that keeps missing memory gets the rest of it without waiting for the fill', async () => {
  const pieces = Array.from({ length: 16 }, (_, n) => [n * 4 * MIB, noise(n, MIB / 4)]);
  const { ref } = await pause(await (await world.host()).boot('v'), 'scattered', pieces);
  const host = await world.host({ fillBytesPerSecond: 64 * MIB, fillDelayMs: HOUR_MS });
  const { memory } = (await host.restore('v', ref)).files.restore;
  const touch = async (some) => {
    for (const [offset] of some) await readAll(memory, PAGE_BYTES, offset);
  };
  await touch(pieces.slice(0, 8));
  expect(memory.missingBytes()).toBeGreaterThanOrEqual(2 * MIB);
  await touch(pieces.slice(8, 12));
  await vi.waitFor(() => expect(memory.missingBytes()).toBe(0), PATIENCE);
});

test('frames are unpacked in the order they were asked for, after any that a read waits for', async () => {
  const unpacker = new DecompressionQueue();
  const started = [];
  let open;
  const gate = new Promise((resolve) => {
    open = resolve;
  });
  const batch = (rank, keys, urgent = []) => {
    const work = keys.map((key) => [key, () => Promise.resolve(started.push(key)).then(() => gate)]);
    return unpacker.run(rank, new Map(work), urgent);
  };
  const blockers = Array.from({ length: 20 }, (_, n) => `blocker-${n}`);
  const ends = [batch(0, blockers), batch(2, ['late', 'hurried']), batch(1, ['early', 'urgent'], ['urgent'])];
  unpacker.hurry('hurried');
  await vi.waitFor(() => expect(started).toContain('hurried'), PATIENCE);
  open();
  await Promise.all(ends);
  expect(started.filter((key) => !blockers.includes(key))).toEqual(['urgent', 'hurried', 'early', 'late']);
});
