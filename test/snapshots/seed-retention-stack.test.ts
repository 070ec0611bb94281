import { mkdirSync, mkdtempSync, readdirSync, rmSync, symlinkSync, utimesSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { seedFolder, seedImage } from '../../host-agent/bases/image.ts';
import { cacheFolder } from '../../host-agent/system/machine-cache.ts';
import { layoutRoot } from '../../shared/protocols/storage/cache-layout.ts';
import { lineageOf } from '../../shared/snapshots/ref.ts';
import { eventually, startStack } from '../support/stack.ts';

test('a host that starts after a long time deletes the unused seeds, and keeps those of its image', async () => {
  const { root, assets } = await seedImage();
  const image = [root, ...Object.values(assets)].map(lineageOf).sort();
  // A cache of its own, with links to what is slow to build.
  const cache = mkdtempSync(join(tmpdir(), 'torpor-cache-'));
  onTestFinished(() => rmSync(cache, { recursive: true }));
  for (const name of readdirSync(cacheFolder()).filter((entry) => ['image', 'firecracker'].includes(entry))) {
    symlinkSync(join(cacheFolder(), name), join(cache, name));
  }
  const [seeds, used] = [layoutRoot(join(cache, 'seeds')), join(cache, 'seeds', 'used')];
  for (const folder of [join(seeds, 'base-unused', 'manifests'), used]) mkdirSync(folder, { recursive: true });
  for (const lineage of image) symlinkSync(join(layoutRoot(seedFolder()), lineage), join(seeds, lineage));
  for (const lineage of readdirSync(seeds)) {
    writeFileSync(join(used, lineage), '');
    utimesSync(join(used, lineage), 0, 0);
  }

  const stack = await startStack({ env: { TORPOR_CACHE_DIR: cache } });
  onTestFinished(async () => {
    await stack.stop();
    await stack.remove();
  });
  await eventually(() => !readdirSync(seeds).includes('base-unused'));
  expect(readdirSync(seeds).sort()).toEqual(image);
});
