// Makes the SQLite file of the embedded queue or bucket give deleted bytes back to the file system. By default SQLite
// only keeps their pages for later writes.
import { open, rename, rm, statfs } from 'node:fs/promises';
import { dirname } from 'node:path';
import { sleep } from '../../shared/async.ts';
import { messageOf } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { syncPath } from '../../shared/system/local-file.ts';
import { MIB, SECOND_MS } from '../../shared/units.ts';

/** What `node:sqlite` and `libsql` have in common. */
export interface Database {
  exec(sql: string): void;
  prepare(sql: string): { all(): Record<string, unknown>[] };
  close(): void;
}

export type DatabaseClass = new (path: string) => Database;

const HEADER_BYTES = 100;
/** A rewrite leaves this much of the disk for the other parts, which start at the same time. */
const SPARE_BYTES = 8 * MIB;
/** Requests wait while a step runs, so it is small. */
const STEP_BYTES = 8 * MIB;
/** The write-ahead log is copied into the file once it is this long, and is then cut back to this. */
const LOG_BYTES = 4 * MIB;
/** A file that is being filled and emptied, as a queue is, keeps this much room. */
const FREE_KEPT_BYTES = MIB;
/** Lets waiting requests through between two steps. */
const STEP_GAP_MS = 20;
const CHECK_AFTER_MS = SECOND_MS;
const RETRY_AFTER_MS = 30 * SECOND_MS;

/**
 * Reads the fields of SQLite's file header that matter here. A query could tell the same, but `libsql` keeps a file open
 * until its statements have been garbage-collected, and with it the disk space of a file that has been replaced.
 */
async function readHeader(path: string): Promise<{ canShrink: boolean; usedBytes: number }> {
  const header = Buffer.alloc(HEADER_BYTES);
  const file = await open(path, 'a+');
  await file.read(header, 0, HEADER_BYTES, 0).finally(() => file.close());
  const pageBytes = header.readUInt16BE(16) === 1 ? 65_536 : header.readUInt16BE(16);
  const [pages, freePages] = [header.readUInt32BE(28), header.readUInt32BE(36)];
  const largestRootPage = header.readUInt32BE(52);
  return { canShrink: largestRootPage !== 0, usedBytes: (pages - freePages) * pageBytes };
}

function execute(Sqlite: DatabaseClass, path: string, sql: string): void {
  const database = new Sqlite(path);
  try {
    database.exec(sql);
  } finally {
    database.close();
  }
}

/**
 * Sees that the file at `path`, which nothing has open, is one that can shrink. SQLite fixes that when a file is made, so
 * any other is rewritten. The original is whole until its flushed copy takes its name, so a crash loses nothing.
 *
 * If the copy cannot be made, the original stays in use and this gives the reason.
 */
export async function makeShrinkable(
  Sqlite: DatabaseClass,
  path: string,
  pageBytes: number,
): Promise<string | undefined> {
  const copy = `${path}.new`;
  const removeCopy = (): Promise<unknown> =>
    Promise.all([copy, `${copy}-journal`].map((file) => rm(file, { force: true })));
  await removeCopy();
  if ((await readHeader(path)).canShrink) return undefined;
  try {
    // This moves the write-ahead log into the file and deletes it. The copy must never be opened with that log.
    execute(Sqlite, path, 'PRAGMA journal_mode = DELETE');
    await syncPath(dirname(path));
    const neededBytes = (await readHeader(path)).usedBytes + SPARE_BYTES;
    const { bavail, bsize } = await statfs(path);
    if (bavail * bsize < neededBytes) return `that needs ${Math.ceil(neededBytes / MIB)} MiB of free disk`;
    const format = `PRAGMA page_size = ${pageBytes}; PRAGMA auto_vacuum = INCREMENTAL`;
    execute(Sqlite, path, `${format}; VACUUM INTO '${copy.replaceAll("'", "''")}'`);
    await syncPath(copy);
  } catch (error) {
    await removeCopy();
    return `that failed (${messageOf(error)})`;
  }
  await rename(copy, path);
  await syncPath(dirname(path));
  return undefined;
}

function pragma(database: Database, name: string): () => number {
  const statement = database.prepare(`PRAGMA ${name}`);
  return () => Number(statement.all()[0]?.[name]);
}

/**
 * Cuts free pages off the file for as long as the process lives. Each step is a transaction of its own.
 * `nextChange` settles when something may have been deleted.
 */
export async function keepShrinking(database: Database, nextChange: () => Promise<unknown>): Promise<void> {
  const pageBytes = pragma(database, 'page_size')();
  database.exec(`PRAGMA wal_autocheckpoint = ${LOG_BYTES / pageBytes}; PRAGMA journal_size_limit = ${LOG_BYTES}`);
  if (pragma(database, 'auto_vacuum')() === 0) return;
  const freePages = pragma(database, 'freelist_count');
  for (;;) {
    try {
      if (freePages() * pageBytes > FREE_KEPT_BYTES) {
        // The file is cut only at a checkpoint. The first also makes room for the step on a disk that is full.
        const checkpoint = 'PRAGMA wal_checkpoint(TRUNCATE)';
        database.exec(`${checkpoint}; PRAGMA incremental_vacuum(${STEP_BYTES / pageBytes}); ${checkpoint}`);
        await sleep(STEP_GAP_MS);
      } else {
        await nextChange();
        await sleep(CHECK_AFTER_MS);
      }
    } catch (error) {
      log.warn('could not shrink the file', { error });
      await sleep(RETRY_AFTER_MS);
    }
  }
}
