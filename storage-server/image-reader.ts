import type { Image } from '../shared/snapshots/manifest.ts';
import type { Extent } from '../shared/snapshots/manifest-layout.ts';
import { type PageRange, pagesOf } from '../shared/snapshots/page-set.ts';
import { rangesOf, type WorkingSetPart } from '../shared/snapshots/working-set.ts';
import { KIB, MIB, PAGE_BYTES } from '../shared/units.ts';
import type { Fetcher } from './fetcher.ts';
import type { FrameCache } from './frame-cache.ts';
import type { Requester } from './requester.ts';

const READ_BEHIND_BYTES = 512 * KIB;
const MIN_READ_AHEAD_BYTES = 2 * MIB;
const MAX_READ_AHEAD_BYTES = 32 * MIB;
/** A guest has several reads in flight, so those of one stream arrive only roughly in order. */
const STREAM_SLACK_BYTES = 4 * MIB;
/** A frame that was just fetched and still cannot be read means that the host's disk is failing. */
const MAX_READ_ATTEMPTS = 3;

/** Reads one image of a snapshot for one volume, fetching what the host lacks. */
export class ImageReader {
  /** The same for every volume that reads these bytes. */
  readonly name: string;
  readonly image: Image;
  readonly requester: Requester;
  /** Called for each read of a frame that is neither cached nor already being fetched. */
  onMiss: (() => void) | undefined;
  readonly #cache: FrameCache;
  readonly #fetcher: Fetcher;
  /** The run of sequential reads since the latest miss, which sizes the read-ahead. */
  #stream: { end: number; bytes: number; fetchedTo: number } | undefined;

  constructor(name: string, image: Image, requester: Requester, from: { frames: FrameCache; fetcher: Fetcher }) {
    this.name = name;
    this.image = image;
    this.requester = requester;
    this.#cache = from.frames;
    this.#fetcher = from.fetcher;
  }

  /** Gives the true bytes or throws. Past the end of the image they are zeros. */
  async read(offset: number, into: Buffer, requesters: readonly Requester[] = [this.requester]): Promise<void> {
    let extents = this.#zeroHoles(offset, into);
    for (let attempt = 0; extents.length > 0; attempt++) {
      if (attempt === MAX_READ_ATTEMPTS) throw new Error(`This host's copy of ${this.name} cannot be read.`);
      const missing = await this.#cache.missing(extents.map((extent) => extent.frame));
      const isMiss = missing.some((frame) => !this.#fetcher.isPending(frame));
      const arrival = missing.length > 0 ? this.#fetcher.fetchNow(missing, requesters) : undefined;
      this.#readAhead(offset, offset + into.length, missing.length > 0, requesters);
      if (isMiss) this.onMiss?.();
      await arrival;
      extents = await this.#copy(extents, offset, into);
    }
  }

  /** Reads what it can without the bucket, and gives the pages that it could not. */
  async readLocal(offset: number, into: Buffer): Promise<PageRange[]> {
    const extents = this.#zeroHoles(offset, into);
    await this.#cache.missing(extents.map((extent) => extent.frame));
    return (await this.#copy(extents, offset, into)).map(({ page, pages }) => [page, page + pages]);
  }

  workingSet(part: WorkingSetPart = 'recorded'): PageRange[] {
    return rangesOf(this.image.workingSet, part);
  }

  isLocal(range: PageRange): boolean {
    return this.image.framesIn([range]).every((frame) => this.#cache.hasOrIsSeeded(frame));
  }

  /** Settles when the pages are here, or when it is clear that they will not come. */
  prefetch(ranges: PageRange[], requesters: readonly Requester[] = [this.requester]): Promise<void> {
    return this.#fetcher.fetchSoon(this.image.framesIn(ranges), requesters);
  }

  missingBytes(): number {
    let pages = 0;
    for (const extent of this.image.extents()) if (!this.#cache.hasOrIsSeeded(extent.frame)) pages += extent.pages;
    return pages * PAGE_BYTES;
  }

  /** Clears the parts of `into` that no extent covers, and gives the extents. */
  #zeroHoles(offset: number, into: Buffer): Extent[] {
    const extents = [...this.image.extents(...pagesOf([offset, offset + into.length]))];
    let at = 0;
    for (const { page, pages } of extents) {
      if (page * PAGE_BYTES - offset > at) into.fill(0, at, page * PAGE_BYTES - offset);
      at = (page + pages) * PAGE_BYTES - offset;
    }
    if (at < into.length) into.fill(0, at);
    return extents;
  }

  /** Gives the extents that the cache could not supply. */
  async #copy(extents: Extent[], offset: number, into: Buffer): Promise<Extent[]> {
    const copied = await Promise.all(
      extents.map((extent) => {
        const at = extent.page * PAGE_BYTES - offset;
        const part = into.subarray(Math.max(0, at), at + extent.pages * PAGE_BYTES);
        return this.#cache.read(extent, Math.max(0, -at), part);
      }),
    );
    return extents.filter((_, index) => !copied[index]);
  }

  /** Fetches around a miss, and keeps further ahead of the reads that follow it the longer they go on. */
  #readAhead(start: number, end: number, missed: boolean, requesters: readonly Requester[]): void {
    let stream = this.#stream;
    if (!stream || Math.abs(start - stream.end) > STREAM_SLACK_BYTES) {
      if (!missed) return;
      stream = { end, bytes: 0, fetchedTo: 0 };
      this.#stream = stream;
    }
    stream.end = end;
    stream.bytes += end - start;
    const aheadBytes = Math.min(MAX_READ_AHEAD_BYTES, Math.max(MIN_READ_AHEAD_BYTES, 2 * stream.bytes));
    if (!missed && end + aheadBytes / 2 < stream.fetchedTo) return;
    const from = missed ? Math.max(0, start - READ_BEHIND_BYTES) : Math.max(end, stream.fetchedTo);
    stream.fetchedTo = end + aheadBytes;
    void this.prefetch([pagesOf([from, stream.fetchedTo])], requesters);
  }
}
