import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { cp, readdir, readFile, rename, stat, utimes, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { afterEach, beforeEach, expect, onTestFinished, test, vi } from 'vitest';
import { seedFolder } from '../../host-agent/bases/image.ts';
import { basesFolder, pruneMachineCache } from '../../host-agent/bases/retention.ts';
import { exportSnapshot, importFile } from '../../host-agent/bases/seed.ts';
import { holdSeed, makeScratch } from '../../host-agent/bases/seed-retention.ts';
import { cached } from '../../host-agent/image/cache.ts';
import { cacheFolder } from '../../host-agent/system/machine-cache.ts';
import { layoutRoot } from '../../shared/protocols/storage/cache-layout.ts';
import { lineageOf } from '../../shared/snapshots/ref.ts';
import { namesIn } from '../../shared/system/local-file.ts';
import { DAY_MS, MIB, PAGE_BYTES } from '../../shared/units.ts';
import { noise, pause, readAll, sha256, useWorld } from './support.ts';

const world = useWorld();

beforeEach(() => void vi.stubEnv('TORPOR_CACHE_DIR', join(world.dir, randomUUID())));
afterEach(() => void vi.unstubAllEnvs());

/** An asset that is in no bucket. */
async function seed(name) {
  const path = join(world.dir, randomUUID());
  await writeFile(path, noise(name, PAGE_BYTES));
  return importFile({ seedDir: seedFolder(), path, sha256: sha256(noise(name, PAGE_BYTES)) });
}

/** Has a host tidy the cache some days from now, and gives the lineages that are left. */
async function leftOnDay(day, storageDir = join(world.dir, 'another-host')) {
  const clock = vi.spyOn(Date, 'now').mockReturnValue(Date.now() + day * DAY_MS);
  await pruneMachineCache(storageDir).finally(() => clock.mockRestore());
  return (await namesIn(layoutRoot(seedFolder()))).sort();
}

/** A base's entry, as a host agent makes it. `build` is called unless the entry is there. */
function baseEntry(ref, build = () => {}) {
  const write = async (scratch) => {
    build();
    await writeFile(join(scratch, 'ref'), ref);
  };
  return cached(basesFolder(), { name: 'base', recipe: ref, files: ['ref'], keep: 9, build: write }, () => {});
}

/** A host that has stopped, and has left a volume with unsaved writes on seeds that were never published. */
async function stoppedHost() {
  const [root, kernel, initrd, tools] = await Promise.all(['root', 'kernel', 'initrd', 'tools'].map(seed));
  const host = await world.host({ seedDirs: [seedFolder()] });
  await leftOnDay(0, host.dir);
  const cold = { memoryBytes: MIB, assets: { kernel, initrd, tools } };
  const { disk } = await host.store.attach({ volume: 'v', from: root, diskBytes: MIB, cold });
  await disk.write(PAGE_BYTES, noise('unsaved', PAGE_BYTES));
  await host.close();
  return { dir: host.dir, lineages: [root, kernel, initrd, tools].map(lineageOf).sort() };
}

test('a seed goes 14 days after it was last needed, however old its files are, and can be made again', async () => {
  const ref = await seed('unused');
  await utimes(join(layoutRoot(seedFolder()), lineageOf(ref)), 0, 0);
  const scratch = await makeScratch(seedFolder());
  expect(await leftOnDay(0)).toEqual([lineageOf(ref)]);
  expect(existsSync(scratch)).toBe(true);
  expect(await leftOnDay(13.9)).toEqual([lineageOf(ref)]);
  expect(await leftOnDay(14.1)).toEqual([]);
  expect((await readdir(seedFolder(), { recursive: true })).sort()).toEqual(['hosts', 'used', 'v1']);
  expect(await seed('unused')).toBe(ref);
});

test('a seed stays while any process holds it, and for 14 days more', async () => {
  const lineage = lineageOf(await seed('held'));
  const [first, second] = [await holdSeed(seedFolder(), lineage), await holdSeed(seedFolder(), lineage)];
  first();
  expect(await leftOnDay(100)).toEqual([lineage]);
  second();
  expect(await leftOnDay(113)).toEqual([lineage]);
  expect(await leftOnDay(115)).toEqual([]);
});

test("the only copy of what lies beneath a stopped host's volume stays until that volume is gone", async () => {
  const { dir, lineages } = await stoppedHost();
  await seed('unrelated');
  await leftOnDay(0);
  expect(await leftOnDay(100)).toEqual(lineages);

  const host = await world.host({ dir, seedDirs: [seedFolder()] });
  const expected = Buffer.concat([noise('root', PAGE_BYTES), noise('unsaved', PAGE_BYTES)]);
  expect(await readAll((await host.store.volume('v')).disk, expected.length)).toEqual(expected);
  await host.store.detach('v');
  expect(await leftOnDay(115)).toEqual([]);
});

test.each([
  ['does not say what it cites', (text) => JSON.stringify({ ...JSON.parse(text), sharedLineages: undefined })],
  ['is damaged', (text) => text.slice(0, 20)],
])("every seed stays while a volume's record %s", async (_how, change) => {
  const { dir, lineages } = await stoppedHost();
  const path = join(dir, 'volumes/v/volume.json');
  await writeFile(path, change(await readFile(path, 'utf8')));
  expect(await leftOnDay(100)).toEqual(lineages);
});

test('a host whose folder is away for some days is not forgotten', async () => {
  const { dir, lineages } = await stoppedHost();
  await leftOnDay(50);
  await rename(dir, `${dir}-away`);
  await leftOnDay(60);
  await rename(`${dir}-away`, dir);
  expect(await leftOnDay(100)).toEqual(lineages);
});

test("a base's entry goes with its seed, and a volume on a base keeps the image beneath it", async () => {
  const builder = await world.host();
  const [kept, unused] = await Promise.all(
    ['base-kept', 'base-unused'].map(async (lineage) => {
      const { ref } = await pause(await builder.boot(lineage), lineage, [[0, noise(lineage, PAGE_BYTES)]]);
      await exportSnapshot({ seedDir: seedFolder(), bucket: world.bucket, ref });
      return ref;
    }),
  );
  for (const ref of [kept, unused]) await baseEntry(ref);
  const image = [world.root, ...Object.values(world.assets)].map(lineageOf);
  await Promise.all(
    image.map((lineage) =>
      cp(join(layoutRoot(world.seedDir), lineage), join(layoutRoot(seedFolder()), lineage), { recursive: true }),
    ),
  );
  const host = await world.host({ seedDirs: [seedFolder()] });
  await (await host.restore('v', kept)).flush();
  await leftOnDay(0, host.dir);
  expect(await leftOnDay(15)).toEqual([...image, 'base-kept'].sort());

  const rebuilt = [];
  for (const ref of [kept, unused]) await baseEntry(ref, () => rebuilt.push(ref));
  expect(rebuilt).toEqual([unused]);
});

test("only root can change the machine's cache, whatever the umask", async () => {
  const umask = process.umask(0);
  onTestFinished(() => void process.umask(umask));
  await baseEntry(await seed('private'));
  await leftOnDay(0, world.dir);
  const names = await readdir(cacheFolder(), { recursive: true, withFileTypes: true });
  const paths = names.filter((name) => !name.isSymbolicLink()).map((name) => join(name.parentPath, name.name));
  const open = [];
  for (const path of [cacheFolder(), ...paths]) if ((await stat(path)).mode & 0o022) open.push(path);
  expect(open).toEqual([]);
});
