import { sleep } from '../shared/async.ts';
import { isErrno, messageOf } from '../shared/errors.ts';
import { allEnded, InFlight, Serial } from '../shared/serial.ts';
import { type PageRange, PageSet, pagesOf } from '../shared/snapshots/page-set.ts';
import type { ReadAt } from '../shared/snapshots/snapshot-writer.ts';
import { PAGE_BYTES } from '../shared/units.ts';
import { Layer, readThrough } from './layer.ts';
import type { LossMarks } from './loss-marks.ts';

const FULL_RETRY_EVERY_MS = 250;

export interface DiskOptions {
  dir: string;
  bytes: number;
  /** Reads the committed snapshot's disk. */
  beneath: ReadAt;
  /** Layers that are already there, oldest first. None of them is written again. */
  layers: Layer[];
  marks: LossMarks;
  /** Set when an earlier server lost writes. Nobody knows which pages they were, so none can be read or written. */
  earlierLoss?: Error;
  /** The number of the layer that takes new writes. */
  nextLayer: number;
  /** Settles once the volume could be found again after a power cut. */
  recorded(): Promise<void>;
}

/** A guest's disk: the committed snapshot, under one layer for each capture since then, under the writable layer. */
export class Disk {
  bytes: number;
  /** Why the first read, write or flush that failed did so. */
  firstError: string | undefined;
  readonly #options: DiskOptions;
  /** Writes are serialised, so that filling in a partial page cannot undo another write, and `seal` cannot split one. */
  readonly #writes = new Serial();
  readonly #reads = new InFlight();
  #sealed: Layer[];
  #top: Layer;
  /** The pages written since `watchWrites`, until the next seal. */
  #watched: PageSet | undefined;
  #isClosed = false;
  #waitingForRoom = 0;

  constructor(options: DiskOptions) {
    this.#options = options;
    this.bytes = options.bytes;
    this.#sealed = options.layers;
    this.#top = new Layer(options.dir, options.nextLayer, options.marks);
  }

  get isWaitingForRoom(): boolean {
    return this.#waitingForRoom > 0;
  }

  /** The layers numbered up to `last`, oldest first. */
  layersUpTo(last: number): Layer[] {
    return this.#sealed.filter((layer) => layer.number <= last);
  }

  wasWrittenAfter(layerNumber: number): boolean {
    return [...this.#sealed, this.#top].some((layer) => layer.number > layerNumber && !layer.isEmpty);
  }

  async read(offset: number, into: Buffer): Promise<void> {
    this.#checkUsable();
    const reading = readThrough([...this.#sealed, this.#top], this.#options.beneath, offset, into);
    return this.#reads.track(reading).catch((error: unknown) => this.#fail(error));
  }

  write(offset: number, data: Buffer): Promise<void> {
    return this.#writes.run(async () => {
      this.#checkUsable();
      const end = offset + data.length;
      if (end > this.bytes) {
        throw Object.assign(new Error(`The disk ends at byte ${this.bytes}.`), { code: 'ENOSPC' });
      }
      if (data.length === 0) return;
      const [firstPage, endPage] = pagesOf([offset, end]);
      this.#watched?.add(firstPage, endPage);
      const head = await this.#readMissingPart(firstPage, firstPage * PAGE_BYTES, offset);
      const tail = await this.#readMissingPart(endPage - 1, end, endPage * PAGE_BYTES);
      const whole = head.length + tail.length === 0 ? data : Buffer.concat([head, data, tail]);
      await this.#retryWhileFull(() => this.#top.write(offset - head.length, whole));
    });
  }

  /** Makes every write that has returned survive a power cut. Like `write`, it waits while the host's disk is full. */
  flush(): Promise<void> {
    return this.#retryWhileFull(() => this.flushOrFail());
  }

  /** For a server that is stopping, and cannot wait for room. */
  async flushOrFail(): Promise<void> {
    this.#checkOpen();
    await allEnded([this.#options.recorded(), ...[...this.#sealed, this.#top].map((layer) => layer.flush())]);
  }

  /** Call it before asking the guest which pages are free, since it may take some of those before it is stopped. */
  watchWrites(): void {
    this.#watched = new PageSet();
  }

  /** Closes the writable layer, and gives its number and what is still free of `wasFree`. This touches no file. */
  seal(wasFree: PageRange[] = []): Promise<{ layer: number; free: PageRange[] }> {
    return this.#writes.run(() => {
      const closed = this.#top;
      this.#sealed = [...this.#sealed, closed];
      this.#top = new Layer(this.#options.dir, closed.number + 1, this.#options.marks);
      const free: PageRange[] = [];
      let done = 0;
      for (const [start, end] of wasFree) {
        // The ranges are the guest's, so each page is looked at only once whatever they say.
        const from = Math.max(start, done);
        done = Math.max(from, Math.min(end, Math.floor(this.bytes / PAGE_BYTES)));
        for (const gap of this.#watched?.gaps(from, done) ?? []) free.push(gap);
      }
      this.#watched = undefined;
      return { layer: closed.number, free };
    });
  }

  /** Stops reading layers that `beneath` now includes. Their files are the caller's to remove, after `readsEnded`. */
  dropUpTo(last: number): Layer[] {
    const dropped = this.layersUpTo(last);
    this.#sealed = this.#sealed.slice(dropped.length);
    return dropped;
  }

  readsEnded(): Promise<void> {
    return this.#reads.settled();
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#writes.run(() => this.readsEnded());
    await allEnded([...this.#sealed, this.#top].map((layer) => layer.close()));
  }

  /** Bytes `[start, end)` of a page that is about to be written in part, unless the writable layer has that page. */
  async #readMissingPart(page: number, start: number, end: number): Promise<Buffer> {
    const bytes = Buffer.allocUnsafe(this.#top.pages.has(page) ? 0 : end - start);
    if (bytes.length > 0) await this.read(start, bytes);
    return bytes;
  }

  /**
   * Waits while the host's disk is full. The guest's programs were told long ago that these bytes were written, so an
   * error would lose them, and leave a damaged file system for the next snapshot.
   */
  async #retryWhileFull(attempt: () => Promise<void>): Promise<void> {
    for (;;) {
      try {
        return await attempt();
      } catch (error) {
        if (!isErrno(error, 'ENOSPC', 'EDQUOT')) this.#fail(error);
      }
      this.#waitingForRoom++;
      await sleep(FULL_RETRY_EVERY_MS);
      this.#waitingForRoom--;
      this.#checkOpen();
    }
  }

  #fail(error: unknown): never {
    this.firstError ??= messageOf(error);
    throw error;
  }

  #checkUsable(): void {
    this.#checkOpen();
    if (this.#options.earlierLoss) throw this.#options.earlierLoss;
  }

  #checkOpen(): void {
    if (this.#isClosed) throw new Error('The disk has been detached.');
  }
}
