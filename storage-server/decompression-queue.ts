import { allEnded } from '../shared/serial.ts';
import { perCore } from '../shared/system/cores.ts';

/** More would not finish sooner, and would delay the frames that guests are waiting for. */
const FRAMES_AT_ONCE = perCore(1, 3, 32);

interface Batch {
  rank: number;
  /** By frame. */
  waiting: Map<string, () => void>;
}

/** Schedules the decompression of downloaded frames. A burst takes longer to decompress and verify than to download. */
export class DecompressionQueue {
  /** Lowest rank first. */
  #batches: Batch[] = [];
  #running = 0;

  /** Runs each frame's work in its turn, and those that are `urgent` at once. Fails only when all have ended. */
  run(rank: number, work: Map<string, () => Promise<void>>, urgent: Iterable<string>): Promise<void> {
    const waiting = new Map<string, () => void>();
    const ends = [...work].map(async ([key, decompress]) => {
      await new Promise<void>((start) => waiting.set(key, start));
      await decompress().finally(() => {
        this.#running--;
        this.#startNext();
      });
    });
    this.#batches = [...this.#batches, { rank, waiting }].sort((a, b) => a.rank - b.rank);
    for (const key of urgent) this.hurry(key);
    this.#startNext();
    return allEnded(ends);
  }

  /** Starts a frame that is waiting for its turn. */
  hurry(key: string): void {
    for (const { waiting } of this.#batches) {
      const start = waiting.get(key);
      if (!start) continue;
      waiting.delete(key);
      this.#running++;
      start();
    }
  }

  #startNext(): void {
    while (this.#running < FRAMES_AT_ONCE && this.#batches[0]) {
      const [key] = this.#batches[0].waiting.keys();
      if (key === undefined) this.#batches.shift();
      else this.hurry(key);
    }
  }
}
