import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { isErrno } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { namesIn, syncPath, unlessAbsent } from '../../shared/system/local-file.ts';
import { HOUR_MS } from '../../shared/units.ts';
import { cacheFolder } from '../system/machine-cache.ts';
import { seedFolder } from './image.ts';
import { pruneSeeds } from './seed-retention.ts';

export const PRUNE_SEEDS_EVERY_MS = 1 * HOUR_MS;

/** Has an entry for each base that was built on this machine, whose one file names the base's seed. */
export function basesFolder(): string {
  return join(cacheFolder(), 'bases');
}

/** Deletes the machine's expired seeds. A base's entry goes with its seed, so that the base is built again if need be. */
export async function pruneMachineCache(storageDir: string): Promise<void> {
  try {
    const lineages = await pruneSeeds({ seedDir: seedFolder(), storageDir, beforeDelete: forgetBase });
    if (lineages.length > 0) log.info('deleted unused seeds', { lineages });
  } catch (error) {
    // The next round tries again. A cache that is mounted read-only is not this host's to tidy.
    if (!isErrno(error, 'EROFS')) log.warn("could not delete unused seeds from the machine's cache", { error });
  }
}

async function forgetBase(lineage: string): Promise<void> {
  for (const name of (await namesIn(basesFolder())).filter((entry) => entry.startsWith('base-'))) {
    const entry = join(basesFolder(), name);
    if (!(await unlessAbsent(readFile(join(entry, 'ref'), 'utf8')))?.startsWith(`${lineage}/`)) continue;
    await rm(entry, { recursive: true, force: true });
    await syncPath(basesFolder());
  }
}
