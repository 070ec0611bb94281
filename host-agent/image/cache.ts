// A cache entry is a folder that appears by one rename, after its files are on disk. So whatever is found under an
// entry's name is whole, and readers need no lock.
import { chmod, mkdir, open, readdir, readFile, rename, rm, stat, utimes, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { poll } from '../../shared/async.ts';
import { isErrno, TorporError } from '../../shared/errors.ts';
import { syncPath } from '../../shared/system/local-file.ts';
import { tryLock } from '../../shared/system/lock.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { hashSparseFile, sha256Hex } from './hash.ts';

/** Part of every key, so entries of another format are never read. */
const CACHE_FORMAT_VERSION = 1;
const HASHES_FILE = 'sha256.json';
const SCRATCH_DIR = 'building';
const LOCK_WAIT_MS = 60 * MINUTE_MS;

export interface Stage<File extends string> {
  name: string;
  /** Everything that the result depends on. */
  recipe: unknown;
  files: readonly File[];
  /** How many entries of this stage stay, most recently used first. With `Infinity`, the caller removes them. */
  keep: number;
  /** Stages with different lanes may be built at the same time. @default one lane for the whole folder */
  lane?: string;
  /** Leaves `files` in the empty folder `scratch`. */
  build(scratch: string): Promise<void>;
}

export interface Entry<File extends string> {
  dir: string;
  sha256: Record<File, string>;
}

/** Gives the stage's entry, and builds it first unless this or another process already has. */
export async function cached<File extends string>(
  cacheDir: string,
  stage: Stage<File>,
  onWait: () => void,
): Promise<Entry<File>> {
  const key = sha256Hex(JSON.stringify([CACHE_FORMAT_VERSION, stage.recipe])).slice(0, 16);
  const dir = join(cacheDir, `${stage.name}-${key}`);
  return (
    (await find(dir, stage)) ??
    withLock(
      cacheDir,
      inLane('lock', stage),
      onWait,
      async () => (await find(dir, stage)) ?? create(cacheDir, dir, stage),
    )
  );
}

function inLane(name: string, { lane }: Stage<string>): string {
  return lane ? `${name}-${lane}` : name;
}

async function find<File extends string>(dir: string, stage: Stage<File>): Promise<Entry<File> | undefined> {
  try {
    const sha256 = JSON.parse(await readFile(join(dir, HASHES_FILE), 'utf8'));
    await Promise.all(stage.files.map((file) => stat(join(dir, file))));
    // The time only orders pruning, so a cache that cannot be written is still good to read.
    await utimes(dir, new Date(), new Date()).catch(() => {});
    return { dir, sha256 };
  } catch (error) {
    if (isErrno(error, 'ENOENT')) return undefined;
    throw error;
  }
}

async function create<File extends string>(cacheDir: string, dir: string, stage: Stage<File>): Promise<Entry<File>> {
  const scratch = join(cacheDir, inLane(SCRATCH_DIR, stage));
  const work = join(scratch, 'work');
  const result = join(scratch, 'result');
  await removeTree(scratch);
  try {
    await mkdir(work, { recursive: true, mode: 0o755 });
    await mkdir(result, { mode: 0o755 });
    await stage.build(work);
    const sha256 = {} as Record<File, string>;
    for (const file of stage.files) {
      await rename(join(work, file), join(result, file));
      sha256[file] = await hashSparseFile(join(result, file));
    }
    await writeFile(join(result, HASHES_FILE), JSON.stringify(sha256));
    for (const file of [...stage.files, HASHES_FILE]) await publish(join(result, file), 0o644);
    await publish(result, 0o755);
    await removeTree(dir);
    await prune(cacheDir, stage.name, stage.keep - 1);
    await rename(result, dir);
    return { dir, sha256 };
  } finally {
    await removeTree(scratch);
  }
}

/** Makes a file durable, and readable by the unprivileged users that VMMs run as. */
async function publish(path: string, mode: number): Promise<void> {
  await chmod(path, mode);
  await syncPath(path);
}

async function prune(cacheDir: string, stageName: string, keep: number): Promise<void> {
  if (keep === Number.POSITIVE_INFINITY) return;
  const dirs = (await readdir(cacheDir)).filter((name) => name.startsWith(`${stageName}-`));
  const entries = await Promise.all(
    dirs.map(async (name) => ({ name, usedAt: (await stat(join(cacheDir, name))).mtimeMs })),
  );
  for (const { name } of entries.sort((a, b) => b.usedAt - a.usedAt).slice(keep)) {
    await removeTree(join(cacheDir, name));
  }
}

function removeTree(path: string): Promise<void> {
  return rm(path, { recursive: true, force: true, maxRetries: 3 });
}

/** The kernel releases the lock when its holder dies. */
async function withLock<T>(cacheDir: string, name: string, onWait: () => void, work: () => Promise<T>): Promise<T> {
  // Whatever the umask, no VMM's user may replace an entry.
  await mkdir(cacheDir, { recursive: true, mode: 0o755 });
  const file = await open(join(cacheDir, name), 'a', 0o600);
  const locked = (): true | undefined => tryLock(file.fd) || undefined;
  try {
    if (!locked()) {
      onWait();
      if (!(await poll(locked, { timeoutMs: LOCK_WAIT_MS, intervalMs: 100 }))) {
        throw new TorporError('timeout', `Another process has been building the image in ${cacheDir} for an hour.`);
      }
    }
    return await work();
  } finally {
    await file.close();
  }
}
