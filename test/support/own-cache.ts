import { mkdirSync, mkdtempSync, readdirSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';
import { seedFolder, seedImage } from '../../host-agent/bases/image.ts';
import { cacheFolder } from '../../host-agent/system/machine-cache.ts';
import { layoutRoot } from '../../shared/protocols/storage/cache-layout.ts';
import { lineageOf } from '../../shared/snapshots/ref.ts';

/** A machine's cache for one test, with links to the image and no base. `image` names the lineages in `seeds`. */
export async function ownCache() {
  const { root, assets } = await seedImage();
  const image = [root, ...Object.values(assets)].map(lineageOf).sort();
  const cache = mkdtempSync('/var/tmp/torpor-cache-');
  onTestFinished(() => rmSync(cache, { recursive: true }));
  for (const name of readdirSync(cacheFolder()).filter((entry) => ['image', 'firecracker'].includes(entry))) {
    symlinkSync(join(cacheFolder(), name), join(cache, name));
  }
  const seeds = layoutRoot(join(cache, 'seeds'));
  mkdirSync(seeds, { recursive: true });
  for (const lineage of image) symlinkSync(join(layoutRoot(seedFolder()), lineage), join(seeds, lineage));
  return { cache, seeds, image };
}
