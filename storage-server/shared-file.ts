import { mapLimit } from '../shared/async.ts';
import { messageOf } from '../shared/errors.ts';
import { log } from '../shared/log.ts';
import { cutRanges, type PageRange, PageSet, pagesOf } from '../shared/snapshots/page-set.ts';
import { PAGE_BYTES } from '../shared/units.ts';
import type { Demand } from './demand.ts';
import { withBuffer } from './fuse/buffers.ts';
import type { Entry, FuseFileSystem, ReadSource, ServedFile } from './fuse/file-system.ts';
import { MAX_TRANSFER_BYTES } from './fuse/protocol.ts';
import type { ImageReader } from './image-reader.ts';

const STORES_AT_ONCE = 4;

/** A volume that uses a shared file. */
export interface Sharer {
  /** The processes that have opened the volume's disk, which is how its VMM is known. */
  readonly vmmPids: ReadonlySet<number>;
  onReadError(message: string): void;
}

/** A read-only image as one inode, so that all VMs that use it share its pages. */
export class SharedFile implements ServedFile {
  readonly bytes: number;
  readonly entry: Entry;
  /** One for each volume that uses it. */
  readonly readers = new Map<ImageReader, Sharer>();
  /** The pages of reads that have failed. */
  readonly #failed = new PageSet();
  readonly #isMemory: boolean;
  /** The processes that have opened the file as root, and not yet as the user that they then become. */
  readonly #launching = new Set<number>();
  /** The working set, once it has been pushed into the page cache. */
  #pushed: PageSet | undefined;
  #isPushing = false;
  #mayPushAgain = false;

  constructor(fileSystem: FuseFileSystem, label: string, bytes: number) {
    this.bytes = bytes;
    this.#isMemory = label === 'memory';
    this.entry = fileSystem.add(label, this);
  }

  async read(offset: number, into: Buffer, source: ReadSource): Promise<void> {
    const [reader] = this.readers.keys();
    if (!reader) throw new Error('No volume uses this file.');
    // The kernel asks only for what it lacks, so it has dropped the working set since. Once for each open is enough.
    if (this.#mayPushAgain && this.#pushed?.has(pagesOf([offset, offset])[0])) this.#push();
    try {
      await reader.read(offset, into, this.#demands);
    } catch (error) {
      this.#reportFailure(pagesOf([offset, offset + into.length]), source, messageOf(error));
      throw error;
    }
  }

  /**
   * QEMU before 8.2 cannot start without opening guest memory for writing. Its process opens the file as root, gives
   * root up, and opens it again. Only that second open may be for writing, and the driver has it closed before the
   * process sees anything that a guest has made. No later open is granted, since a VMM cannot become root again.
   */
  grantsWriteAccess({ pid, uid }: { pid: number; uid: number }): boolean {
    if (!this.#isMemory || pid === 0) return false;
    if (uid !== 0) return this.#launching.delete(pid);
    this.#launching.add(pid);
    return false;
  }

  onOpen(): void {
    if (this.#pushed) this.#mayPushAgain = true;
    else this.#push();
  }

  onForget(): void {
    this.#pushed = undefined;
  }

  get #demands(): Demand[] {
    return [...this.readers.keys()].map((reader) => reader.demand);
  }

  /**
   * Tells the volume whose VMM gets the error. The kernel tells nobody of a read-ahead that fails. Each process that
   * needs one of those pages asks for it again through its own open file, and only that failure reaches the process.
   */
  #reportFailure([start, end]: PageRange, { pid, isDirect }: ReadSource, message: string): void {
    const isReadAhead = !isDirect && end - start > 1 && !this.#failed.has(start);
    this.#failed.add(start, end);
    if (isReadAhead) return;
    const sharers = [...this.readers.values()];
    const own = sharers.filter(({ vmmPids }) => vmmPids.has(pid));
    // Firecracker reads its kernel or its device state before it opens its disk.
    const starting = sharers.filter(({ vmmPids }) => vmmPids.size === 0);
    for (const sharer of own.length > 0 ? own : starting) sharer.onReadError(message);
  }

  /** Puts the working set in the page cache, so that the guest's first faults do not come here one by one. */
  #push(): void {
    const [reader] = this.readers.keys();
    if (!reader || this.#isPushing) return;
    this.#isPushing = true;
    this.#mayPushAgain = false;
    this.#pushed = undefined;
    const hot = PageSet.of(reader.workingSet());
    const pieces = [...cutRanges(hot.runs(), MAX_TRANSFER_BYTES / PAGE_BYTES)];
    const local = new Set(pieces.filter((piece) => reader.isLocal(piece)));
    // A fault reads its neighbours too, so one on a guess that was only fetched would still wait for the bucket.
    const guesses = [...cutRanges(reader.workingSet('guessed'), MAX_TRANSFER_BYTES / PAGE_BYTES)];
    const inOrder = [
      ...local,
      ...pieces.filter((piece) => !local.has(piece)),
      ...guesses.filter((piece) => !reader.isLocal(piece)),
    ];
    mapLimit(inOrder, STORES_AT_ONCE, (piece) => this.#store(piece, local.has(piece)))
      .then((stored) => {
        if (stored.every(Boolean)) this.#pushed = hot;
      })
      .catch((error: unknown) => log.warn('could not preload a working set', { file: reader.name, error }))
      .finally(() => {
        this.#isPushing = false;
      });
  }

  async #store(piece: PageRange, isLocal: boolean): Promise<boolean> {
    const [reader] = this.readers.keys();
    if (!reader) return false;
    if (!isLocal && !reader.isLocal(piece)) await reader.prefetch([piece], this.#demands);
    return withBuffer(async (buffer) => {
      const offset = piece[0] * PAGE_BYTES;
      const data = buffer.subarray(0, Math.min(this.bytes, piece[1] * PAGE_BYTES) - offset);
      const unread = await reader.readLocal(offset, data);
      return unread.length === 0 && this.entry.store(offset, data);
    });
  }
}
