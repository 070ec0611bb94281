import { perCore } from '../system/cores.ts';
import { KIB, MIB } from '../units.ts';
import { type Frame, inPackOrder, type LooseFrame } from './frames.ts';
import { type PackRef, packRef } from './keys.ts';
import type { SnapshotRef } from './ref.ts';

export const MAX_PACK_BYTES = 8 * MIB;
/** 64 MiB, which bounds a pack of very compressible data once it is decompressed. */
export const MAX_PACK_PAGES = 16_384;
const MAX_PACKS_IN_FLIGHT = perCore(1, 3, 8);
/** Downloading this much and dropping it costs less than another request. */
const MAX_SPAN_GAP_BYTES = 256 * KIB;

/** Lays frames end to end in packs named after one snapshot. Await each call before making the next. */
export class PackWriter {
  /** The size of all frames added so far. */
  storedBytes = 0;
  readonly #writer: SnapshotRef;
  readonly #store: (pack: PackRef, bytes: Buffer) => Promise<void>;
  readonly #storing: Promise<void>[] = [];
  readonly #spareBuffers: Buffer[] = [];
  #buffer: Buffer | undefined;
  #number = 0;
  #offset = 0;
  #rawPage = 0;

  /** `store` may use the bytes only until it settles. */
  constructor(writer: SnapshotRef, store: (pack: PackRef, bytes: Buffer) => Promise<void>) {
    this.#writer = writer;
    this.#store = store;
  }

  async add({ stored, pages, checksum }: LooseFrame): Promise<Frame> {
    if (this.#offset + stored.length > MAX_PACK_BYTES || this.#rawPage + pages > MAX_PACK_PAGES) {
      this.#closePack();
      if (this.#storing.length >= MAX_PACKS_IN_FLIGHT) await this.#storing.shift();
    }
    const pack = packRef(this.#writer, this.#number);
    const frame = { pack, offset: this.#offset, storedBytes: stored.length, rawPage: this.#rawPage, pages, checksum };
    this.#buffer ??= this.#spareBuffers.pop() ?? Buffer.allocUnsafeSlow(MAX_PACK_BYTES);
    this.#offset += stored.copy(this.#buffer, this.#offset);
    this.#rawPage += pages;
    this.storedBytes += stored.length;
    return frame;
  }

  /** Returns once every pack is stored. Only then may a manifest that cites them be written. */
  async finish(): Promise<void> {
    this.#closePack();
    await Promise.all(this.#storing);
  }

  #closePack(): void {
    const buffer = this.#buffer;
    if (!buffer) return;
    const storing = this.#store(packRef(this.#writer, this.#number++), buffer.subarray(0, this.#offset));
    // A failure is reported by the `add` or `finish` that waits for this pack.
    storing.then(
      () => this.#spareBuffers.push(buffer),
      () => {},
    );
    this.#storing.push(storing);
    this.#buffer = undefined;
    this.#offset = 0;
    this.#rawPage = 0;
  }
}

/** Frames that one ranged request can fetch. */
export interface Span {
  pack: PackRef;
  start: number;
  end: number;
  frames: Frame[];
}

export function spansOf(frames: Iterable<Frame>, maxSpanBytes: number): Span[] {
  const spans: Span[] = [];
  for (const frame of inPackOrder(frames)) {
    const last = spans.at(-1);
    const end = frame.offset + frame.storedBytes;
    if (
      last?.pack === frame.pack &&
      frame.offset - last.end <= MAX_SPAN_GAP_BYTES &&
      end - last.start <= maxSpanBytes
    ) {
      last.end = end;
      last.frames.push(frame);
    } else {
      spans.push({ pack: frame.pack, start: frame.offset, end, frames: [frame] });
    }
  }
  return spans;
}

/** A frame's compressed bytes, out of a pack's bytes from `start` on. */
export function storedBytesOf(frame: Frame, bytes: Buffer, start = 0): Buffer {
  return bytes.subarray(frame.offset - start, frame.offset - start + frame.storedBytes);
}
