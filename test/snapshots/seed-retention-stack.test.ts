import { mkdirSync, readdirSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { ownCache } from '../support/own-cache.ts';
import { eventually, startStack } from '../support/stack.ts';

test('a host that starts after a long time deletes the unused seeds, and keeps those of its image', async () => {
  const { cache, seeds, image } = await ownCache();
  const used = join(cache, 'seeds', 'used');
  for (const folder of [join(seeds, 'base-unused', 'manifests'), used]) mkdirSync(folder, { recursive: true });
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
