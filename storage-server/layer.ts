// A page's bit reaches the map file only after the page itself is durable, and bits are never cleared. So after a
// crash, even one that tore the map, each page reads as something the guest wrote or as what lay beneath.

import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { allEnded, Serial } from '../shared/serial.ts';
import { BLOCK_BYTES, BLOCK_PAGES, PageSet, pagesOf } from '../shared/snapshots/page-set.ts';
import type { ReadAt } from '../shared/snapshots/snapshot-writer.ts';
import { LocalFile, namesIn, removeFile, syncPath, unlessAbsent } from '../shared/system/local-file.ts';
import { PAGE_BYTES } from '../shared/units.ts';
import type { LossMarks } from './loss-marks.ts';

/** Pages that replace those of an image. Each is at its own offset in a sparse file. */
export interface Overlay {
  pages: PageSet;
  file: Pick<LocalFile, 'read'>;
}

/** Reads each page from the last overlay that has it, or else from `beneath`. */
export function readThrough(
  overlays: readonly Overlay[],
  beneath: ReadAt,
  offset: number,
  into: Buffer,
): Promise<void> {
  const end = offset + into.length;
  const [firstPage, endPage] = pagesOf([offset, end]);
  const ownerOf = (page: number): Overlay | undefined => overlays.findLast((overlay) => overlay.pages.has(page));
  const reads: Promise<void>[] = [];
  for (let page = firstPage; page < endPage; ) {
    const owner = ownerOf(page);
    const from = Math.max(offset, page * PAGE_BYTES);
    do page++;
    while (page < endPage && ownerOf(page) === owner);
    const part = into.subarray(from - offset, Math.min(end, page * PAGE_BYTES) - offset);
    reads.push(owner ? owner.file.read(from, part) : beneath(from, part));
  }
  return allEnded(reads);
}

const LAYER_FILE = /^layer-(\d+)\.data$/;
const EMPTY_BLOCK = Buffer.alloc(BLOCK_BYTES);

/** The pages that a guest wrote to its disk between two captures. Its files appear with the first write. */
export class Layer implements Overlay {
  readonly number: number;
  readonly pages = new PageSet();
  readonly file: LocalFile;
  readonly #dir: string;
  readonly #map: LocalFile;
  readonly #flushes = new Serial();
  readonly #unsavedBlocks = new Set<number>();
  #hasUnsyncedData = false;
  #namesAreDurable = false;
  #isClosed = false;

  constructor(dir: string, number: number, marks: LossMarks) {
    const options = { writable: true, onLoss: () => marks.add(number) };
    this.number = number;
    this.#dir = dir;
    this.file = new LocalFile(join(dir, `layer-${number}.data`), options);
    this.#map = new LocalFile(join(dir, `layer-${number}.map`), options);
  }

  /** The layers in a folder, oldest first. */
  static async loadAll(dir: string, marks: LossMarks): Promise<Layer[]> {
    const numbers = (await namesIn(dir)).flatMap((name) => LAYER_FILE.exec(name)?.[1] ?? []).map(Number);
    const layers = numbers.sort((a, b) => a - b).map((number) => new Layer(dir, number, marks));
    for (const layer of layers) {
      const map = (await unlessAbsent(readFile(layer.#map.path))) ?? Buffer.alloc(0);
      for (let at = 0; at < map.length; at += BLOCK_BYTES) {
        const block = Buffer.alloc(BLOCK_BYTES);
        map.copy(block, 0, at);
        if (!block.equals(EMPTY_BLOCK)) layer.pages.blocks.set(at / BLOCK_BYTES, block);
      }
    }
    return layers;
  }

  get isEmpty(): boolean {
    return this.pages.blocks.size === 0;
  }

  /** A page that the layer does not have yet must be written whole. */
  async write(offset: number, data: Buffer): Promise<void> {
    await this.file.write(offset, data);
    this.#hasUnsyncedData = true;
    for (const [start, end] of [...this.pages.gaps(...pagesOf([offset, offset + data.length]))]) {
      this.pages.add(start, end);
      for (let block = Math.floor(start / BLOCK_PAGES); block * BLOCK_PAGES < end; block++) {
        this.#unsavedBlocks.add(block);
      }
    }
  }

  /** Makes every write that has returned survive a power cut. */
  flush(): Promise<void> {
    return this.#flushes.run(async () => {
      if (this.#isClosed || !this.#hasUnsyncedData) return;
      // Copied first: a write that lands during the sync must not get its bit from this flush.
      const blocks = [...this.#unsavedBlocks].map((index) => ({
        index,
        bits: Uint8Array.from(this.pages.blocks.get(index) as Uint8Array),
      }));
      this.#unsavedBlocks.clear();
      this.#hasUnsyncedData = false;
      try {
        await this.#save(blocks);
      } catch (error) {
        for (const { index } of blocks) this.#unsavedBlocks.add(index);
        this.#hasUnsyncedData = true;
        throw error;
      }
    });
  }

  close(): Promise<void> {
    this.#isClosed = true;
    return this.#flushes.run(() => allEnded([this.file.close(), this.#map.close()]));
  }

  async remove(): Promise<void> {
    await this.close();
    await removeFile(this.#map.path);
    await removeFile(this.file.path);
  }

  async #save(blocks: { index: number; bits: Uint8Array }[]): Promise<void> {
    await this.file.sync();
    if (blocks.length === 0) return;
    for (const { index, bits } of blocks) await this.#map.write(index * BLOCK_BYTES, bits);
    await this.#map.sync();
    if (!this.#namesAreDurable) await syncPath(this.#dir);
    this.#namesAreDurable = true;
  }
}
