import { closeSync, fstatSync, futimesSync, mkdirSync, openSync, statSync } from 'node:fs';
import { lstat, lutimes, mkdir, mkdtemp, rename, rm, stat, symlink } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { poll } from '../../shared/async.ts';
import { isErrno, TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { layoutRoot } from '../../shared/protocols/storage/cache-layout.ts';
import { readRecord, volumesFolder } from '../../shared/protocols/storage/volume-record.ts';
import { namesIn, syncPath, unlessAbsent } from '../../shared/system/local-file.ts';
import { tryLock } from '../../shared/system/lock.ts';
import { DAY_MS, MINUTE_MS } from '../../shared/units.ts';
import { sha256Hex } from '../image/hash.ts';

const SEED_KEPT_MS = 14 * DAY_MS;
/** A scratch folder this old was left by a crash. */
const SCRATCH_KEPT_MS = 1 * DAY_MS;
const SCRATCH_PREFIX = 'importing-';
/** A deletion keeps the lock only for a few renames. */
const HOLD_WAIT_MS = 1 * MINUTE_MS;
/** Whatever the umask, no VMM's user may add or replace anything here. */
export const SEED_FOLDERS = { recursive: true, mode: 0o755 } as const;

/** A folder on the seeds' file system, which readers ignore. */
export async function makeScratch(seedDir: string): Promise<string> {
  await mkdir(layoutRoot(seedDir), SEED_FOLDERS);
  return mkdtemp(join(seedDir, SCRATCH_PREFIX));
}

/** Opens and locks a lineage's file in `used/`. One that has none yet counts as used now. */
function tryLockUse(seedDir: string, lineage: string, kind: 'shared' | 'exclusive'): number | undefined {
  const path = usePath(seedDir, lineage);
  mkdirSync(join(seedDir, 'used'), SEED_FOLDERS);
  const fd = openSync(path, 'a', 0o600);
  // A deletion may have removed the file between the open and the lock.
  if (tryLock(fd, kind) && fstatSync(fd).ino === statSync(path, { throwIfNoEntry: false })?.ino) return fd;
  closeSync(fd);
  return undefined;
}

function usePath(seedDir: string, lineage: string): string {
  return join(seedDir, 'used', lineage);
}

/** Keeps a lineage, which need not be there yet, until this process ends or calls the returned function. */
export async function holdSeed(seedDir: string, lineage: string): Promise<() => void> {
  try {
    const fd = await poll(() => tryLockUse(seedDir, lineage, 'shared'), { timeoutMs: HOLD_WAIT_MS });
    if (fd === undefined) throw new TorporError('timeout', `Another process has locked ${usePath(seedDir, lineage)}.`);
    futimesSync(fd, new Date(), new Date());
    return () => closeSync(fd);
  } catch (error) {
    // A cache that is read-only or full is still good to read, and a lineage without a file in `used/` is not deleted.
    if (isErrno(error, 'EROFS', 'ENOSPC')) return () => {};
    throw error;
  }
}

export interface PruneRequest {
  seedDir: string;
  /** The storage folder of the host that asks. It is remembered, so its volumes count when it is not running. */
  storageDir: string;
  /** Removes any reference to a lineage that is about to be deleted. */
  beforeDelete(lineage: string): Promise<void>;
}

/** Deletes the lineages that have not been needed for `SEED_KEPT_MS`, and gives their names. */
export async function pruneSeeds(request: PruneRequest): Promise<string[]> {
  const { seedDir, storageDir } = request;
  const now = Date.now();
  await registerHost(seedDir, storageDir);
  const isCited = await citedByVolumes(seedDir, now);
  const lineages = new Set([...(await namesIn(layoutRoot(seedDir))), ...(await namesIn(join(seedDir, 'used')))]);
  const deleted: string[] = [];
  for (const lineage of lineages) {
    if (await deleteIfExpired(request, lineage, isCited(lineage), now)) deleted.push(lineage);
  }
  for (const name of (await namesIn(seedDir)).filter((entry) => entry.startsWith(SCRATCH_PREFIX))) {
    const madeAt = (await unlessAbsent(stat(join(seedDir, name))))?.mtimeMs ?? now;
    if (now - madeAt > SCRATCH_KEPT_MS) await rm(join(seedDir, name), { recursive: true, force: true });
  }
  return deleted;
}

async function deleteIfExpired(
  { seedDir, beforeDelete }: PruneRequest,
  lineage: string,
  isCited: boolean,
  now: number,
): Promise<boolean> {
  const path = usePath(seedDir, lineage);
  const fd = tryLockUse(seedDir, lineage, 'exclusive');
  let scratch: string;
  try {
    if (fd === undefined || isCited) {
      await unlessAbsent(lutimes(path, new Date(now), new Date(now)));
      return false;
    }
    if (now - fstatSync(fd).mtimeMs < SEED_KEPT_MS) return false;
    await beforeDelete(lineage);
    // One rename takes all of it away, so a crash cannot leave a manifest without its packs.
    scratch = await makeScratch(seedDir);
    await unlessAbsent(rename(join(layoutRoot(seedDir), lineage), join(scratch, lineage)));
    await syncPath(layoutRoot(seedDir));
    await rm(path);
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
  await rm(scratch, { recursive: true, force: true });
  return true;
}

/** `hosts/` has a link to the storage folder of each host that uses the seeds. */
async function registerHost(seedDir: string, storageDir: string): Promise<void> {
  const [hostsDir, target] = [join(seedDir, 'hosts'), resolve(storageDir)];
  await mkdir(hostsDir, SEED_FOLDERS);
  try {
    await symlink(target, join(hostsDir, sha256Hex(target).slice(0, 32)));
    await syncPath(hostsDir);
  } catch (error) {
    if (!isErrno(error, 'EEXIST')) throw error;
  }
}

/**
 * Gives a test of whether any volume on this machine depends on a lineage. If a record cannot be read, every lineage
 * passes.
 */
async function citedByVolumes(seedDir: string, now: number): Promise<(lineage: string) => boolean> {
  const cited = new Set<string>();
  let isInDoubt = false;
  for (const name of await namesIn(join(seedDir, 'hosts'))) {
    const link = join(seedDir, 'hosts', name);
    try {
      if (!(await isStillThere(link, now))) continue;
      for (const volume of await namesIn(volumesFolder(link))) {
        const record = await readRecord(join(volumesFolder(link), volume));
        if (record && !record.sharedLineages) isInDoubt = true;
        for (const lineage of record?.sharedLineages ?? []) cited.add(lineage);
      }
    } catch (error) {
      log.warn("keeping all seeds, because a host's volumes cannot be read", { link, error });
      isInDoubt = true;
    }
  }
  return (lineage) => isInDoubt || cited.has(lineage);
}

/** A folder that is missing may be on a disk that is not mounted, so its link stays for as long as its seeds would. */
async function isStillThere(link: string, now: number): Promise<boolean> {
  if (await unlessAbsent(stat(link))) {
    await lutimes(link, new Date(now), new Date(now));
    return true;
  }
  const seenAt = (await unlessAbsent(lstat(link)))?.mtimeMs ?? now;
  if (now - seenAt >= SEED_KEPT_MS) await rm(link, { force: true });
  return false;
}
