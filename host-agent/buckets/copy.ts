// What the two directions of a one-shot copy share.
import { backoffMs, sleep } from '../../shared/async.ts';
import { causeOf, StoreRefusal } from '../../shared/buckets/answers.ts';
import { hasCode, messageOf, TorporError } from '../../shared/errors.ts';
import { FILE_MAX_BYTES } from '../../shared/protocols/guest/protocol.ts';
import type { CopyResult } from '../../shared/protocols/host/frames.ts';
import { GIB } from '../../shared/units.ts';
import type { Guest } from '../guest/guest.ts';
import { BucketAccessLost, type BucketClient } from './bucket-client.ts';
import { KEY_MAX_BYTES } from './keys.ts';

/** Half of the guest agent's threads for files, so that other calls still get one. */
export const FILES_AT_ONCE = 4;
/** How s3fs tells a folder, and the bits of `x-amz-meta-mode` that give a file's type. */
export const FOLDER_TYPE = 'application/x-directory';
export const [S_IFMT, S_IFREG, S_IFDIR, S_IFLNK] = [0o170000, 0o100000, 0o040000, 0o120000];

/** A copy names this many of the files that it skipped, and counts them all. */
const SKIPPED_SHOWN_MAX = 100;
const ENTRIES_MAX = 1_000_000;
const ATTEMPTS = 4;
const RETRY_FIRST_MS = 200;
const RETRY_MAX_MS = 2000;
/** S3 answers 400 to these too, and they say nothing about the file. */
const GENERAL_REFUSAL = /Token|Authorization|Region|Location|Bucket|RequestTimeout/;

/** A file that is left out, while the copy goes on. */
export class SkipEntry extends Error {}

export function skipIfHuge(bytes: number): void {
  if (bytes > FILE_MAX_BYTES) throw new SkipEntry(`It is larger than ${FILE_MAX_BYTES / GIB} GiB.`);
}

function isFaultOfEntry(error: unknown): boolean {
  if (error instanceof BucketAccessLost) return false;
  if (error instanceof StoreRefusal) {
    const { status, code = '' } = error;
    return status === 400 ? !GENERAL_REFUSAL.test(code) : code === 'NoSuchKey' || code === 'InvalidObjectState';
  }
  return error instanceof SkipEntry || hasCode(error, 'not_found', 'invalid_request', 'conflict', 'too_large');
}

/** A copy of the text's start. A bare slice would keep the whole text in memory. */
function truncate(text: string): string {
  return Buffer.from(text.slice(0, KEY_MAX_BYTES)).toString();
}

export class Copy {
  readonly result: CopyResult = { files: 0, bytes: 0, skipped_count: 0, skipped: [] };
  readonly client: BucketClient;
  readonly signal: AbortSignal;
  /** The user who owns the files and folders that are copied in. */
  readonly owner: string | undefined;
  readonly #guest: Guest;
  #entries = 0;

  constructor(guest: Guest, client: BucketClient, signal: AbortSignal, owner?: string) {
    this.#guest = guest;
    this.owner = owner;
    this.client = client;
    this.signal = signal;
  }

  /** Throws once the guest has stopped, or the client has left. */
  get guest(): Guest {
    this.signal.throwIfAborted();
    return this.#guest;
  }

  /** Counts an entry against the limit, since a store or a guest could list entries for ever. */
  count(): void {
    if (++this.#entries > ENTRIES_MAX) throw new RangeError(`a copy may have ${ENTRIES_MAX} entries`);
  }

  /** Copies one file or folder. A fault of that entry alone is noted, and any other ends the copy. */
  async entry(path: string, work: () => Promise<void>): Promise<void> {
    this.count();
    await work().catch((error: unknown) => {
      if (!isFaultOfEntry(error) || this.signal.aborted) throw error;
      if (this.result.skipped_count++ < SKIPPED_SHOWN_MAX) {
        this.result.skipped.push({ path: truncate(path), reason: truncate(messageOf(error)) });
      }
    });
  }

  copied(bytes: number): void {
    this.result.files++;
    this.result.bytes += bytes;
  }

  /** Retries `work` after a transient failure of the store. */
  async withRetries<T>(work: () => Promise<T>): Promise<T> {
    for (let attempt = 1; ; attempt++) {
      try {
        return await work();
      } catch (error) {
        const isFinal = error instanceof StoreRefusal && error.status < 500 && error.status !== 429;
        if (isFinal || error instanceof TorporError || error instanceof SkipEntry || attempt === ATTEMPTS) throw error;
        await sleep(backoffMs(attempt, RETRY_FIRST_MS, RETRY_MAX_MS), this.signal);
      }
    }
  }

  /** Why the copy ended early, and how far it got. */
  failure(error: unknown): TorporError {
    const cause = this.signal.aborted ? this.signal.reason : error;
    const { files, bytes } = this.result;
    const code = cause instanceof TorporError ? cause.code : 'conflict';
    const message = `The copy stopped after ${files} ${files === 1 ? 'file' : 'files'}: ${causeOf(cause)}.`;
    return new TorporError(code, message, { files, bytes });
  }
}
