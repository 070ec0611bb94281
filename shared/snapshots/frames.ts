import { createHash, subtle } from 'node:crypto';
import { TorporError } from '../errors.ts';
import { KIB, PAGE_BYTES } from '../units.ts';
import type { PackRef } from './keys.ts';
import { compress, decompress } from './zstd.ts';

const CHECKSUM_BYTES = 16;
export const MAX_FRAME_PAGES = 64;
/** zstd adds a few bytes to data that it cannot shrink. */
export const MAX_STORED_FRAME_BYTES = MAX_FRAME_PAGES * PAGE_BYTES + 4 * KIB;

/** Some pages, compressed together. They need not be neighbours in their image. */
export interface Frame {
  pack: PackRef;
  /** Where the compressed bytes are in the pack. */
  offset: number;
  storedBytes: number;
  /** How many pages the frames before it in the pack hold: its place in a decompressed copy of the pack. */
  rawPage: number;
  pages: number;
  /** Of the raw pages. */
  checksum: Buffer;
}

/** A frame that has no place in a pack yet. */
export interface LooseFrame {
  stored: Buffer;
  pages: number;
  checksum: Buffer;
}

/** Tells frames apart, since a manifest makes a new object each time that one is asked for. */
export function frameKey({ pack, offset }: Frame): string {
  return `${pack}@${offset}`;
}

async function checksumOf(raw: Buffer): Promise<Buffer> {
  return Buffer.from(await subtle.digest('SHA-256', raw), 0, CHECKSUM_BYTES);
}

/** Hashes on this thread: a guest may be waiting, and handing a frame to another costs more than hashing it. */
export function matchesChecksum(frame: Frame, raw: Buffer): boolean {
  if (raw.length !== frame.pages * PAGE_BYTES) return false;
  return frame.checksum.equals(createHash('sha256').update(raw).digest().subarray(0, CHECKSUM_BYTES));
}

export async function compressFrame(raw: Buffer): Promise<LooseFrame> {
  const [stored, checksum] = await Promise.all([compress(raw), checksumOf(raw)]);
  return { stored, pages: raw.length / PAGE_BYTES, checksum };
}

export function damagedFrame(frame: Frame, why: string, cause?: unknown): TorporError {
  const message = `The frame at byte ${frame.offset} of pack ${frame.pack} ${why}.`;
  return new TorporError('snapshot_damaged', message, { pack: frame.pack }, { cause });
}

/** Gives a frame's pages, or throws `snapshot_damaged`. */
export async function openFrame(frame: Frame, stored: Buffer): Promise<Buffer> {
  if (stored.length !== frame.storedBytes) throw damagedFrame(frame, 'is cut short');
  const raw = await decompress(stored).catch((error: unknown) => {
    throw damagedFrame(frame, 'does not decompress', error);
  });
  if (!matchesChecksum(frame, raw)) throw damagedFrame(frame, 'fails its checksum');
  return raw;
}

/** Gives each frame once, in the order of the packs' names and then of the bytes in each. */
export function inPackOrder(frames: Iterable<Frame>): Frame[] {
  const packs = new Map<PackRef, Map<number, Frame>>();
  for (const frame of frames) {
    const byOffset = packs.get(frame.pack) ?? new Map<number, Frame>();
    packs.set(frame.pack, byOffset.set(frame.offset, frame));
  }
  return [...packs]
    .sort(([a], [b]) => (a < b ? -1 : 1))
    .flatMap(([, byOffset]) => [...byOffset.values()].sort((a, b) => a.offset - b.offset));
}
