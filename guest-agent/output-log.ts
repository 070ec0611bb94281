import { BATCH_MAX_CHUNKS, type Batch } from '../shared/protocols/guest/protocol.ts';
import type { OutputStream } from '../shared/protocols/guest/records.ts';
import { KIB, MIB } from '../shared/units.ts';

export const REPLAY_MAX_BYTES = MIB;
export const CHUNK_MAX_BYTES = 64 * KIB;
/** Bounds the bookkeeping for output that is read a few bytes at a time. */
const CHUNKS_MAX = 8192;
/** Half the log, so that a process can go on writing while a batch is on its way. */
const BATCH_MAX_BYTES = REPLAY_MAX_BYTES / 2;
/** A log grows to this size without calling `mayGrow`, so that every log can hold a whole chunk. */
const FREE_BYTES = CHUNK_MAX_BYTES;

/**
 * The newest output of one process, in numbered chunks on a ring. A number never changes its meaning once it has been
 * shown to anyone. Until then, the newest chunk takes in what follows on the same stream.
 */
export class OutputLog {
  readonly #mayGrow: (extraBytes: number) => boolean;
  #ring = Buffer.alloc(0);
  /** The offset of the oldest byte in the ring. */
  #head = 0;
  #bytes = 0;
  #chunks: Batch['chunks'] = [];
  #newestSeq = 0;
  #shownSeq = 0;

  constructor(mayGrow: (extraBytes: number) => boolean) {
    this.#mayGrow = mayGrow;
  }

  get capacity(): number {
    return this.#ring.length;
  }

  get newestSeq(): number {
    return this.#newestSeq;
  }

  /** One past the newest when nothing is kept. */
  get oldestSeq(): number {
    return this.#newestSeq - this.#chunks.length + 1;
  }

  summary(): { oldest_seq: number; newest_seq: number; bytes: number } {
    this.#shownSeq = this.#newestSeq;
    return { oldest_seq: this.#newestSeq && this.oldestSeq, newest_seq: this.#newestSeq, bytes: this.#bytes };
  }

  /** How much the next `append` may bring without evicting a chunk later than `evictableSeq`. */
  room(evictableSeq: number): number {
    const evictable = Math.min(Math.max(evictableSeq - this.oldestSeq + 1, 0), this.#chunks.length);
    if (this.#chunks.length >= CHUNKS_MAX && evictable === 0) return 0;
    let capacity = Math.max(this.capacity, FREE_BYTES);
    const wanted = this.#bytes + CHUNK_MAX_BYTES;
    if (this.#bytes >= capacity / 2 && wanted > capacity && capacity < REPLAY_MAX_BYTES && this.#mayGrow(capacity)) {
      capacity *= 2;
      this.#resize(capacity);
    }
    let room = capacity - this.#bytes;
    for (let index = 0; index < evictable && room < CHUNK_MAX_BYTES; index++) room += this.#chunks[index]?.[1] ?? 0;
    return Math.min(room, CHUNK_MAX_BYTES);
  }

  /** `data` must fit the last `room`. */
  append(stream: OutputStream, data: Buffer): void {
    const needed = Math.min(this.#bytes + data.length, FREE_BYTES);
    if (needed > this.capacity) this.#resize(2 ** Math.ceil(Math.log2(needed)));
    while (this.#bytes + data.length > this.capacity || this.#chunks.length >= CHUNKS_MAX) {
      const bytes = this.#chunks.shift()?.[1] ?? 0;
      this.#head = (this.#head + bytes) % this.capacity;
      this.#bytes -= bytes;
    }
    const copied = data.copy(this.#ring, (this.#head + this.#bytes) % this.capacity);
    if (copied < data.length) data.copy(this.#ring, 0, copied);
    this.#bytes += data.length;
    const newest = this.#newestSeq > this.#shownSeq ? this.#chunks.at(-1) : undefined;
    if (newest?.[0] === stream && newest[1] + data.length <= CHUNK_MAX_BYTES) {
      newest[1] += data.length;
    } else {
      this.#chunks.push([stream, data.length]);
      this.#newestSeq++;
    }
  }

  /** The next chunks after `after`, which must not be evicted, and a copy of their bytes. */
  read(after: number): { chunks: Batch['chunks']; data: Buffer } {
    const later = this.#chunks.slice(after - this.oldestSeq + 1);
    const chunks: Batch['chunks'] = [];
    let laterBytes = 0;
    let bytes = 0;
    for (const chunk of later) {
      laterBytes += chunk[1];
      if (laterBytes > BATCH_MAX_BYTES || chunks.length === BATCH_MAX_CHUNKS) continue;
      chunks.push(chunk);
      bytes = laterBytes;
    }
    this.#shownSeq = Math.max(this.#shownSeq, after + chunks.length);
    const data = Buffer.allocUnsafe(bytes);
    this.#copyOut(data, this.#bytes - laterBytes, bytes);
    return { chunks, data };
  }

  /** Evicts everything and frees the ring. */
  clear(): void {
    this.#chunks = [];
    this.#bytes = 0;
    this.#resize(0);
  }

  #resize(capacity: number): void {
    const ring = Buffer.allocUnsafeSlow(capacity);
    this.#copyOut(ring, 0, this.#bytes);
    this.#ring = ring;
    this.#head = 0;
  }

  #copyOut(target: Buffer, offset: number, bytes: number): void {
    if (bytes === 0) return;
    const start = (this.#head + offset) % this.capacity;
    const copied = this.#ring.copy(target, 0, start, Math.min(start + bytes, this.capacity));
    if (copied < bytes) this.#ring.copy(target, copied, 0, bytes - copied);
  }
}
