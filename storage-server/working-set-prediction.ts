// A recorded working set dates from the guest's last wake, and the guest has run since. This file predicts which of the
// pages that it changed it will need at its next wake. A wrong prediction only costs time.

import { setImmediate as yieldToServing } from 'node:timers/promises';
import { cutRanges, PageSet } from '../shared/snapshots/page-set.ts';
import type { ImageChange } from '../shared/snapshots/snapshot-writer.ts';
import type { Prediction } from '../shared/snapshots/working-set.ts';
import { KIB, PAGE_BYTES } from '../shared/units.ts';

const BATCH_PAGES = 256;
const PAGE_WORDS = PAGE_BYTES / 8;
/** Prime, so that it falls on every field of an array of structures. */
const SAMPLE_EVERY_WORDS = 7;
const MIN_MATCHES = 2;
/** Of the 256 first bytes in each 16 of a page, about 162 differ in noise, and under 120 in code or text. */
const MIN_DISTINCT_NOISE_BYTES = 140;
/** A file system writes its own records, and small files, in runs no longer than this. */
const MAX_SMALL_WRITE_PAGES = (64 * KIB) / PAGE_BYTES;

const seenBytes = new Uint8Array(256);

function isNoise(halves: Uint32Array, page: number): boolean {
  seenBytes.fill(0);
  let distinct = 0;
  for (let word = page * PAGE_WORDS; word < (page + 1) * PAGE_WORDS; word += 2) {
    const byte = (halves[2 * word] as number) & 0xff;
    distinct += 1 - (seenBytes[byte] as number);
    seenBytes[byte] = 1;
  }
  return distinct >= MIN_DISTINCT_NOISE_BYTES;
}

/** Tells what a page of an x86-64 Linux guest holds from a sample of its 64-bit words, given as halves. */
function kindOf(halves: Uint32Array, page: number): 'kernel' | 'structures' | 'noise' | 'content' {
  let [kernel, small] = [0, 0];
  for (let word = page * PAGE_WORDS; word < (page + 1) * PAGE_WORDS; word += SAMPLE_EVERY_WORDS) {
    const [low, high] = [halves[2 * word] as number, halves[2 * word + 1] as number];
    const isKernelPointer = high >>> 16 === 0xffff && high !== 0xffffffff;
    // Present, accessed and not executable.
    const isPageTableEntry = high >>> 8 === 0x800000 && (low & 0x21) === 0x21;
    if (isKernelPointer || isPageTableEntry) kernel++;
    else if (high >>> 15 === 0) small++;
  }
  if (kernel >= MIN_MATCHES) return 'kernel';
  if (small >= PAGE_WORDS / SAMPLE_EVERY_WORDS / 4) return 'structures';
  return isNoise(halves, page) ? 'noise' : 'content';
}

/**
 * The kernel's own records, and then pages of pointers and small numbers, such as heaps and stacks. A waking guest
 * follows these one miss at a time, and they compress well. File content, which is most of a busy guest, is left out.
 * Freshly written noise, such as a download, is unlikely even if it was touched just after the last wake.
 */
export async function predictMemory({ pages, read }: Pick<ImageChange, 'pages' | 'read'>): Promise<Prediction> {
  const buffer = Buffer.allocUnsafeSlow(BATCH_PAGES * PAGE_BYTES);
  const halves = new Uint32Array(buffer.buffer);
  const found = { kernel: new PageSet(), structures: new PageSet(), noise: new PageSet() };
  let pagesSinceYield = 0;
  for (const [start, end] of cutRanges(pages.runs(), BATCH_PAGES)) {
    await read(start * PAGE_BYTES, buffer.subarray(0, (end - start) * PAGE_BYTES));
    for (let page = start; page < end; page++) {
      const kind = kindOf(halves, page - start);
      if (kind !== 'content') found[kind].add(page, page + 1);
    }
    pagesSinceYield += end - start;
    if (pagesSinceYield < BATCH_PAGES) continue;
    pagesSinceYield = 0;
    await yieldToServing();
  }
  return { likely: [...found.kernel.runs(), ...found.structures.runs()], unlikely: found.noise };
}

/** Predicts the pages of small writes, since a file system writes inodes and directories that way. */
export function predictDisk(pages: PageSet): Prediction {
  const likely = [...pages.runs()].filter(([start, end]) => end - start <= MAX_SMALL_WRITE_PAGES);
  return { likely, unlikely: new PageSet() };
}
