// Linux reports a failed write-back once, to the process that has the file open. A mark passes that news on to the next
// storage server, which would otherwise take what is left of a layer for all that the guest wrote.
//
// A disk that has just lost data may not take the mark either. So it goes first to a spare folder in memory, before
// anyone hears of the loss, and then to the volume's folder, as often as it takes. If the machine restarts before the
// disk has taken it, the volume is as after a power cut: no flush succeeds after a loss, and a layer's map lists only
// pages that were stored.
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { sleep } from '../shared/async.ts';
import { log } from '../shared/log.ts';
import { InFlight } from '../shared/serial.ts';
import { namesIn, replaceFile } from '../shared/system/local-file.ts';
import { SECOND_MS } from '../shared/units.ts';

const MARK_FILE = /^layer-(\d+)\.lost$/;
const RETRY_EVERY_MS = 1 * SECOND_MS;

function markName(layer: number): string {
  return `layer-${layer}.lost`;
}

async function marksIn(dir: string): Promise<number[]> {
  return (await namesIn(dir)).flatMap((name) => MARK_FILE.exec(name)?.[1] ?? []).map(Number);
}

/** Which layers of one volume the host's disk has failed to store. */
export class LossMarks {
  readonly #dir: string;
  readonly #spareDir: string;
  readonly #layers = new Set<number>();
  readonly #writes = new InFlight();
  readonly #closing = new AbortController();

  private constructor(dir: string, spareDir: string) {
    this.#dir = dir;
    this.#spareDir = spareDir;
  }

  static async load(dir: string, spareDir: string): Promise<LossMarks> {
    const marks = new LossMarks(dir, spareDir);
    const [stored, spare] = await Promise.all([marksIn(dir), marksIn(spareDir)]);
    for (const layer of stored) marks.#layers.add(layer);
    for (const layer of spare) marks.add(layer);
    return marks;
  }

  hasAnyAfter(layer: number): boolean {
    return [...this.#layers].some((lost) => lost > layer);
  }

  add(layer: number): void {
    if (this.#layers.has(layer)) return;
    this.#layers.add(layer);
    try {
      mkdirSync(this.#spareDir, { recursive: true, mode: 0o700 });
      writeFileSync(join(this.#spareDir, markName(layer)), '');
    } catch (error) {
      log.error('could not mark a lost layer in the run folder', { dir: this.#spareDir, error });
    }
    void this.#writes.track(this.#store(layer));
  }

  /** Makes a last attempt to write each mark that is not on the disk yet. */
  async close(): Promise<void> {
    this.#closing.abort();
    await this.#writes.settled();
  }

  async #store(layer: number): Promise<void> {
    const { signal } = this.#closing;
    for (let attempt = 0; ; attempt++) {
      const isLast = signal.aborted;
      try {
        return await replaceFile(join(this.#dir, markName(layer)), '');
      } catch (error) {
        if (attempt === 0) log.error("could not mark a lost layer on the host's disk", { dir: this.#dir, error });
        if (isLast) return;
      }
      // Closing only cuts the wait short.
      await sleep(RETRY_EVERY_MS, signal).catch(() => {});
    }
  }
}
