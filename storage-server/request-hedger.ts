import { scaled } from '../shared/timeouts.ts';
import { SECOND_MS } from '../shared/units.ts';

const MIN_HEDGE_AFTER_MS = 150;
/** A request is slow once it has taken this many times the usual. */
const SLOW_FACTOR = 3;
/** When everything is slow, doubling every request would only make it worse. */
const MAX_HEDGES_AT_ONCE = 4;
const REQUEST_TIMEOUT_MS = scaled(30 * SECOND_MS);
/** The weight of the newest request in the usual time. */
const SMOOTHING = 0.1;

/** Sends a second copy of a slow read to the bucket, and takes whichever answer comes first. */
export class RequestHedger {
  #usualMs = MIN_HEDGE_AFTER_MS / SLOW_FACTOR;
  #hedges = 0;

  /** A copy goes out only while `isAwaited`, since in a burst every request is slow and most are not needed yet. */
  run<T>(request: (signal: AbortSignal) => Promise<T>, isAwaited = (): boolean => true): Promise<T> {
    return new Promise((resolve, reject) => {
      const running = new Set<AbortController>();
      const end = (): void => {
        clearInterval(hedgeTimer);
        clearTimeout(deadline);
        for (const loser of running) loser.abort();
      };
      const send = async (): Promise<void> => {
        const attempt = new AbortController();
        const startedAt = performance.now();
        running.add(attempt);
        try {
          resolve(await request(attempt.signal).finally(() => running.delete(attempt)));
          this.#usualMs += SMOOTHING * (performance.now() - startedAt - this.#usualMs);
        } catch (error) {
          if (running.size > 0) return;
          reject(error);
        }
        end();
      };
      const hedgeTimer = setInterval(
        () => {
          if (this.#hedges >= MAX_HEDGES_AT_ONCE || !isAwaited()) return;
          clearInterval(hedgeTimer);
          this.#hedges++;
          void send().finally(() => this.#hedges--);
        },
        Math.max(MIN_HEDGE_AFTER_MS, SLOW_FACTOR * this.#usualMs),
      );
      const deadline = setTimeout(() => {
        reject(new Error(`the bucket did not answer within ${REQUEST_TIMEOUT_MS / SECOND_MS} s`));
        end();
      }, REQUEST_TIMEOUT_MS);
      void send();
    });
  }
}
