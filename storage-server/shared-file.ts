import { mapLimit } from '../shared/async.ts';
import { messageOf } from '../shared/errors.ts';
import { log } from '../shared/log.ts';
import { cutRanges, type PageRange, PageSet, pagesOf } from '../shared/snapshots/page-set.ts';
import { perCore } from '../shared/system/cores.ts';
import { PAGE_BYTES } from '../shared/units.ts';
import { withBuffer } from './fuse/buffers.ts';
import { type Entry, type FuseFileSystem, ReadDeclined, type ReadSource, type ServedFile } from './fuse/file-system.ts';
import { MAX_TRANSFER_BYTES } from './fuse/protocol.ts';
import type { ImageReader } from './image-reader.ts';
import type { Requester } from './requester.ts';

const STORES_AT_ONCE = perCore(1, 4, 16);
/** A fault that comes for one page is given the others of this many that are on the host. */
const NEIGHBOURHOOD_PAGES = 64;

/** A volume that uses a shared file. */
export interface FileUser {
  /** The processes that have opened the volume's disk, which is how its VMM is known. */
  readonly vmmPids: ReadonlySet<number>;
  onReadError(message: string): void;
}

/** A read-only image as one inode, so that all VMs that use it share its pages. */
export class SharedFile implements ServedFile {
  readonly bytes: number;
  readonly entry: Entry;
  /** One for each volume that uses it. */
  readonly readers = new Map<ImageReader, FileUser>();
  /** The pages of reads that have failed. */
  readonly #failed = new PageSet();
  /** The pages of read-aheads that were declined. */
  readonly #declined = new PageSet();
  /** The pages that the kernel has been given, though it may have dropped some. */
  #given = new PageSet();
  readonly #isMemory: boolean;
  /** The processes that have opened the file as root, and not yet as the user that they then become. */
  readonly #launching = new Set<number>();
  /** The working set, once it has been pushed into the page cache. */
  #preloaded: PageSet | undefined;
  #isPreloading = false;
  #mayPreloadAgain = false;

  constructor(fileSystem: FuseFileSystem, label: string, bytes: number) {
    this.bytes = bytes;
    this.#isMemory = label === 'memory';
    this.entry = fileSystem.add(label, this);
  }

  async read(offset: number, into: Buffer, source: ReadSource): Promise<void> {
    const [reader] = this.readers.keys();
    if (!reader) throw new Error('No volume uses this file.');
    // A read of a preloaded page means that the kernel has dropped the working set. Preload it again, once for each
    // open.
    if (this.#mayPreloadAgain && this.#preloaded?.has(pagesOf([offset, offset])[0])) this.#preload();
    const pages = pagesOf([offset, offset + into.length]);
    if (this.#declines(pages, source, reader)) throw new ReadDeclined();
    try {
      await reader.read(offset, into, this.#requesters);
    } catch (error) {
      this.#reportFailure(pages, source, messageOf(error));
      throw error;
    }
    this.#given.add(...pages);
    if (this.#isMemory && !source.isDirect && pages[1] - pages[0] === 1) this.#giveNeighbours(pages[0], reader);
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
    if (this.#preloaded) this.#mayPreloadAgain = true;
    else this.#preload();
  }

  onForget(): void {
    this.#preloaded = undefined;
    this.#given = new PageSet();
  }

  get #requesters(): Requester[] {
    return [...this.readers.keys()].map((reader) => reader.requester);
  }

  /**
   * A fault reads its surroundings too, and waits for them all. So a guest that takes a free page would wait for the bucket
   * to send neighbours that it does not want. When such a read is declined, the kernel asks again for the one page.
   */
  #declines([start, end]: PageRange, { isDirect }: ReadSource, reader: ImageReader): boolean {
    const isReadAhead = this.#isMemory && !isDirect && end - start > 1 && !this.#declined.has(start);
    if (!isReadAhead || reader.isLocal([start, end])) return false;
    this.#declined.add(start, end);
    return true;
  }

  #giveNeighbours(page: number, reader: ImageReader): void {
    const start = page - (page % NEIGHBOURHOOD_PAGES);
    const end = Math.min(start + NEIGHBOURHOOD_PAGES, Math.ceil(this.bytes / PAGE_BYTES));
    const pieces = [...this.#given.gaps(start, end)].flatMap((gap) => reader.localParts(gap));
    for (const piece of pieces) this.#given.add(...piece);
    mapLimit(pieces, 1, (piece) => this.#store(piece, true)).catch((error: unknown) => {
      log.warn('could not push pages into the page cache', { file: reader.name, error });
    });
  }

  /**
   * Tells the volume whose VMM gets the error. The kernel tells nobody of a read-ahead that fails. Each process that
   * needs one of those pages asks for it again through its own open file, and only that failure reaches the process.
   */
  #reportFailure([start, end]: PageRange, { pid, isDirect }: ReadSource, message: string): void {
    const isReadAhead = !isDirect && end - start > 1 && !this.#failed.has(start);
    this.#failed.add(start, end);
    if (isReadAhead) return;
    const users = [...this.readers.values()];
    const own = users.filter(({ vmmPids }) => vmmPids.has(pid));
    // Firecracker reads its kernel or its device state before it opens its disk.
    const starting = users.filter(({ vmmPids }) => vmmPids.size === 0);
    for (const user of own.length > 0 ? own : starting) user.onReadError(message);
  }

  /** Puts the working set in the page cache, so that the guest's first faults do not come here one by one. */
  #preload(): void {
    const [reader] = this.readers.keys();
    if (!reader || this.#isPreloading) return;
    this.#isPreloading = true;
    this.#mayPreloadAgain = false;
    this.#preloaded = undefined;
    const hot = PageSet.of(reader.workingSet());
    const pieces = [...cutRanges(hot.runs(), MAX_TRANSFER_BYTES / PAGE_BYTES)];
    const local = new Set(pieces.filter((piece) => reader.isLocal(piece)));
    const inOrder = [...local, ...pieces.filter((piece) => !local.has(piece))];
    mapLimit(inOrder, STORES_AT_ONCE, (piece) => this.#store(piece, local.has(piece)))
      .then((stored) => {
        if (stored.every(Boolean)) this.#preloaded = hot;
      })
      .catch((error: unknown) => log.warn('could not preload a working set', { file: reader.name, error }))
      .finally(() => {
        this.#isPreloading = false;
      });
  }

  async #store(piece: PageRange, isLocal: boolean): Promise<boolean> {
    const [reader] = this.readers.keys();
    if (!reader) return false;
    if (!isLocal && !reader.isLocal(piece)) await reader.prefetch([piece], this.#requesters);
    return withBuffer(async (buffer) => {
      const offset = piece[0] * PAGE_BYTES;
      const data = buffer.subarray(0, Math.min(this.bytes, piece[1] * PAGE_BYTES) - offset);
      const unread = await reader.readLocal(offset, data);
      if (unread.length === 0) this.#given.add(...piece);
      return unread.length === 0 && this.entry.store(offset, data);
    });
  }
}
