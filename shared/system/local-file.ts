import { randomUUID } from 'node:crypto';
import { constants } from 'node:fs';
import { type FileHandle, open, readdir, rename, rm, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { hasCode, isErrno, messageOf, TorporError } from '../errors.ts';
import { checkWriteBack, dropCleanPages, readCached } from './page-cache.ts';

/** Whether a file's bytes are gone for good, so that no retry will read them. It holds for errors of the storage server too. */
export function isDiskLoss(error: unknown): error is TorporError {
  return hasCode(error, 'internal') && error.details.disk_loss === true;
}

export function diskLoss(what: string, cause?: unknown): TorporError {
  return new TorporError('internal', `The host's disk lost data: ${what}.`, { disk_loss: true }, { cause });
}

export interface LocalFileOptions {
  writable?: boolean;
  beforeCreate?(): Promise<unknown>;
  /** Is told that a write-back has failed, before any caller is. */
  onLoss?(): void;
}

/**
 * A file that is opened when it is first used, and again after `close`. It never makes the event loop wait for a disk.
 *
 * Linux reports a failed write-back once and calls the pages clean. Once it has dropped them, they read as zeros or as
 * older bytes, with no error. So after such a failure every read, write and sync here throws.
 */
export class LocalFile {
  readonly path: string;
  readonly #writable: boolean;
  readonly #beforeCreate: (() => Promise<unknown>) | undefined;
  readonly #onLoss: (() => void) | undefined;
  /** Of the file that was opened first. */
  #identity: string | undefined;
  #opening: Promise<FileHandle> | undefined;
  #handle: FileHandle | undefined;
  #hasUnsyncedWrites = false;
  #loss: Error | undefined;

  constructor(path: string, options: LocalFileOptions = {}) {
    this.path = path;
    this.#writable = options.writable ?? false;
    this.#beforeCreate = options.beforeCreate;
    this.#onLoss = options.onLoss;
  }

  get hasUnsyncedWrites(): boolean {
    return this.#hasUnsyncedWrites;
  }

  /** Fills `into`, or throws. */
  async read(position: number, into: Buffer): Promise<void> {
    // What the page cache has is copied at once, which is far quicker than a trip through the thread pool.
    let done = this.#handle ? readCached(this.#handle.fd, position, into) : 0;
    while (done < into.length) {
      const { bytesRead } = await (await this.#open()).read(into, done, into.length - done, position + done);
      if (bytesRead === 0) throw new Error(`${this.path} ends before byte ${position + into.length}.`);
      done += bytesRead;
    }
    this.#checkWhole();
  }

  async write(position: number, data: Uint8Array): Promise<void> {
    if (this.#loss) throw this.#loss;
    for (let done = 0; done < data.length; ) {
      done += (await (await this.#open()).write(data, done, data.length - done, position + done)).bytesWritten;
      this.#hasUnsyncedWrites = true;
    }
  }

  async sync(): Promise<void> {
    const handle = await this.#open();
    // Otherwise the sync could hear of an old failure, and a read beside it would not.
    this.#checkWhole();
    this.#hasUnsyncedWrites = false;
    await handle.datasync().catch((error: unknown) => this.#lose(error));
    this.#checkWhole();
  }

  /** Waits for the system calls in progress. */
  async close(): Promise<void> {
    const opening = this.#opening;
    this.#opening = undefined;
    this.#handle = undefined;
    // A file that could not be opened has nothing to close, and its user has had the error.
    await opening?.then(
      (handle) => handle.close(),
      () => {},
    );
  }

  #checkWhole(): void {
    try {
      if (this.#handle) checkWriteBack(this.#handle.fd);
    } catch (error) {
      this.#lose(error);
    }
    if (this.#loss) throw this.#loss;
  }

  #lose(cause: unknown): void {
    this.#loss ??= diskLoss(messageOf(cause), cause);
    this.#onLoss?.();
    // Whoever opens the file next must not find bytes that only memory has.
    if (this.#handle) dropCleanPages(this.#handle.fd);
  }

  #open(): Promise<FileHandle> {
    if (this.#opening) return this.#opening;
    const opening = this.#openNow();
    this.#opening = opening;
    opening.then(
      (handle) => {
        if (this.#opening === opening) this.#handle = handle;
      },
      () => {
        if (this.#opening === opening) this.#opening = undefined;
      },
    );
    return opening;
  }

  async #openNow(): Promise<FileHandle> {
    const create = this.#writable && this.#identity === undefined;
    if (create) await this.#beforeCreate?.();
    const flags = (this.#writable ? constants.O_RDWR : constants.O_RDONLY) | (create ? constants.O_CREAT : 0);
    const handle = await open(this.path, flags, 0o600);
    try {
      const { ino, birthtimeNs } = await handle.stat({ bigint: true });
      this.#identity ??= `${ino}@${birthtimeNs}`;
      // The holes of another file at this path would pass for the data that was here.
      if (this.#identity !== `${ino}@${birthtimeNs}`) throw new Error(`${this.path} has been replaced.`);
      return handle;
    } catch (error) {
      await handle.close();
      throw error;
    }
  }
}

/** Makes a file's content, or the names in a folder, survive a power cut. */
export async function syncPath(path: string): Promise<void> {
  const handle = await open(path);
  try {
    await handle.sync();
  } finally {
    await handle.close();
  }
}

/** After a crash at any moment, the file is the old one or the new one. */
export async function replaceFile(path: string, content: Buffer | string): Promise<void> {
  const draft = `${path}.${randomUUID()}`;
  try {
    await writeFile(draft, content, { mode: 0o600 });
    await syncPath(draft);
    await rename(draft, path);
  } catch (error) {
    await rm(draft, { force: true });
    throw error;
  }
  await syncPath(dirname(path));
}

/** Removes a file's name at once, and does not wait for its blocks to be freed, which can take seconds. */
export async function removeFile(path: string): Promise<void> {
  const handle = await unlessAbsent(open(path));
  try {
    await rm(path, { force: true });
  } finally {
    // It was opened only for reading, so a failed close loses nothing.
    handle?.close().catch(() => {});
  }
}

/** Gives `undefined` when the file that `work` wants is not there. */
export async function unlessAbsent<T>(work: Promise<T>): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (isErrno(error, 'ENOENT')) return undefined;
    throw error;
  }
}

export async function namesIn(dir: string): Promise<string[]> {
  return (await unlessAbsent(readdir(dir))) ?? [];
}
