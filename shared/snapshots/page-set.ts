import { type ByteRange, PAGE_BYTES } from '../units.ts';

/** Pages `[start, end)`. */
export type PageRange = readonly [start: number, end: number];

export const BLOCK_BYTES = 4096;
export const BLOCK_PAGES = BLOCK_BYTES * 8;

/** The pages that hold any of these bytes. */
export function pagesOf([start, end]: ByteRange): PageRange {
  return [Math.floor(start / PAGE_BYTES), Math.ceil(end / PAGE_BYTES)];
}

/** Cuts ranges so that none is longer than `maxPages`. */
export function* cutRanges(ranges: Iterable<PageRange>, maxPages: number): Generator<PageRange> {
  for (const [start, end] of ranges) {
    for (let page = start; page < end; page += maxPages) yield [page, Math.min(end, page + maxPages)];
  }
}

/** A bitmap of pages, kept in blocks so that its cost follows what is in it and not the size of the image. */
export class PageSet {
  /** Block N has a bit, lowest first, for each page from `N * BLOCK_PAGES` on. */
  readonly blocks = new Map<number, Uint8Array>();

  static of(ranges: Iterable<PageRange>): PageSet {
    const set = new PageSet();
    for (const [start, end] of ranges) set.add(start, end);
    return set;
  }

  static union(sets: readonly PageSet[]): PageSet {
    const union = new PageSet();
    for (const set of sets) {
      for (const [index, block] of set.blocks) {
        const isFirst = !union.blocks.has(index);
        const target = union.#block(index);
        if (isFirst) target.set(block);
        else for (let at = 0; at < BLOCK_BYTES; at++) target[at] = (target[at] as number) | (block[at] as number);
      }
    }
    return union;
  }

  has(page: number): boolean {
    const byte = this.blocks.get(Math.floor(page / BLOCK_PAGES))?.[(page % BLOCK_PAGES) >> 3] ?? 0;
    return (byte & (1 << (page & 7))) !== 0;
  }

  add(start: number, end: number): void {
    for (let page = start; page < end; ) {
      const block = this.#block(Math.floor(page / BLOCK_PAGES));
      const at = (page % BLOCK_PAGES) >> 3;
      const wholeBytes = page & 7 ? 0 : Math.min(Math.floor((end - page) / 8), BLOCK_BYTES - at);
      if (wholeBytes > 0) block.fill(0xff, at, at + wholeBytes);
      else block[at] = (block[at] as number) | (1 << (page & 7));
      page += 8 * wholeBytes || 1;
    }
  }

  without(others: PageSet): PageSet {
    const rest = new PageSet();
    for (const [index, block] of this.blocks) {
      const kept = rest.#block(index);
      const taken = others.blocks.get(index);
      kept.set(block);
      if (taken) for (let at = 0; at < BLOCK_BYTES; at++) kept[at] = (kept[at] as number) & ~(taken[at] as number);
    }
    return rest;
  }

  /** The runs of members within `[start, end)`, in order. */
  *runs(start = 0, end = (Math.max(-1, ...this.blocks.keys()) + 1) * BLOCK_PAGES): Generator<PageRange> {
    for (let page = this.#next(true, start, end); page < end; ) {
      const runEnd = this.#next(false, page, end);
      yield [page, runEnd];
      page = this.#next(true, runEnd, end);
    }
  }

  /** The runs of other pages within `[start, end)`, in order. */
  *gaps(start: number, end: number): Generator<PageRange> {
    let page = start;
    for (const [runStart, runEnd] of this.runs(start, end)) {
      if (runStart > page) yield [page, runStart];
      page = runEnd;
    }
    if (page < end) yield [page, end];
  }

  /** The first page from `page` on that is, or is not, a member; at most `end`. */
  #next(member: boolean, page: number, end: number): number {
    while (page < end) {
      const index = Math.floor(page / BLOCK_PAGES);
      const blockEnd = Math.min(end, (index + 1) * BLOCK_PAGES);
      const block = this.blocks.get(index);
      if (!block && !member) return page;
      while (block && page < blockEnd) {
        const byte = block[(page % BLOCK_PAGES) >> 3] as number;
        const wanted = (member ? byte : byte ^ 0xff) >> (page & 7);
        if (wanted & 1) return page;
        page = wanted === 0 ? (page | 7) + 1 : page + 1;
      }
      page = blockEnd;
    }
    return end;
  }

  #block(index: number): Uint8Array {
    let block = this.blocks.get(index);
    if (!block) {
      block = new Uint8Array(BLOCK_BYTES);
      this.blocks.set(index, block);
    }
    return block;
  }
}
