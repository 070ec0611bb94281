import { allEnded } from '../shared/serial.ts';
import { perCore } from '../shared/system/cores.ts';
import { MIB, SECOND_MS } from '../shared/units.ts';

/** More would not finish sooner, and would delay the frames that guests are waiting for. */
const FRAMES_AT_ONCE = perCore(1, 3, 32);
/** By then a guest's first command has mostly had the frames that it needs. */
const DEFERRED_MS = 5 * SECOND_MS;
/** Compressed bytes. Past this, a download is unpacked in its turn like any other. */
const MAX_DEFERRED_BYTES = perCore(64, 256, 2048) * MIB;

interface Batch {
  rank: number;
  /** By frame. */
  waiting: Map<string, () => void>;
  /** Set while it takes no turns. */
  deferred?: { bytes: number; timer: NodeJS.Timeout };
}

/**
 * Schedules the decompression of downloaded frames. Unpacking and checking them costs several times what downloading does,
 * so frames that were fetched on a guess wait in memory, and cost a guest only as far as it needs them.
 */
export class DecompressionQueue {
  /** Lowest rank first. */
  #batches: Batch[] = [];
  #running = 0;
  #deferredBytes = 0;

  /**
   * Runs each frame's work in its turn, and those that are `urgent` at once. With `deferBytes`, which is what they hold in
   * memory, their turn comes only after a while. Fails only when all have ended.
   */
  run(
    rank: number,
    work: Map<string, () => Promise<void>>,
    urgent: Iterable<string>,
    deferBytes?: number,
  ): Promise<void> {
    const batch: Batch = { rank, waiting: new Map() };
    const ends = [...work].map(async ([key, decompress]) => {
      await new Promise<void>((start) => batch.waiting.set(key, start));
      await decompress().finally(() => {
        this.#running--;
        this.#startNext();
      });
    });
    if (deferBytes !== undefined && this.#deferredBytes + deferBytes <= MAX_DEFERRED_BYTES) {
      this.#deferredBytes += deferBytes;
      batch.deferred = { bytes: deferBytes, timer: setTimeout(() => this.stopDeferring(rank), DEFERRED_MS).unref() };
    }
    this.#batches = [...this.#batches, batch].sort((a, b) => a.rank - b.rank);
    for (const key of urgent) this.hurry(key);
    this.#startNext();
    return allEnded(ends);
  }

  isDeferred(rank: number): boolean {
    return this.#batches.some((batch) => batch.rank === rank && batch.deferred);
  }

  stopDeferring(rank: number): void {
    for (const batch of this.#batches) {
      if (batch.rank !== rank || !batch.deferred) continue;
      clearTimeout(batch.deferred.timer);
      this.#deferredBytes -= batch.deferred.bytes;
      batch.deferred = undefined;
    }
    this.#startNext();
  }

  /** Starts a frame that is waiting for its turn. */
  hurry(key: string): void {
    for (const batch of this.#batches) this.#start(batch, key);
  }

  #start({ waiting }: Batch, key: string): void {
    const start = waiting.get(key);
    if (!start) return;
    waiting.delete(key);
    this.#running++;
    start();
  }

  #startNext(): void {
    while (this.#running < FRAMES_AT_ONCE) {
      const batch = this.#batches.find(({ deferred }) => !deferred);
      if (!batch) return;
      const [key] = batch.waiting.keys();
      if (key === undefined) this.#batches.splice(this.#batches.indexOf(batch), 1);
      else this.#start(batch, key);
    }
  }
}
