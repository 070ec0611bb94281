import { mapLimit, sleep } from '../shared/async.ts';
import type { Image } from '../shared/snapshots/manifest.ts';
import { spansOf } from '../shared/snapshots/packs.ts';
import { SECOND_MS } from '../shared/units.ts';
import type { CacheIndex } from './cache-index.ts';
import { type Fetcher, MAX_SPAN_BYTES } from './fetcher.ts';
import type { FrameCache } from './frame-cache.ts';
import type { Requester } from './requester.ts';

/** `speed` multiplies the host's limit. */
const PACES = {
  background: { spansAtOnce: 3, speed: 1, yieldsToMisses: true },
  eager: { spansAtOnce: 16, speed: 8, yieldsToMisses: false },
};
type Pace = keyof typeof PACES;
/** The background fill waits this long after any guest on the host has had a cache miss. */
const QUIET_AFTER_MISS_MS = 200;

export interface FillerOptions {
  index: CacheIndex;
  frames: FrameCache;
  fetcher: Fetcher;
  /** For the whole host. */
  bytesPerSecond: number;
}

/** Downloads the rest of an image in the background, so that a running guest stops depending on the bucket. */
export class BackgroundFiller {
  readonly #options: FillerOptions;
  #nextTurnAt = 0;

  constructor(options: FillerOptions) {
    this.#options = options;
  }

  /** Stops early when the cache is full or `isWanted` gives false. Rejects when the requester is cancelled. */
  async fill(image: Image, requester: Requester, isWanted: () => boolean, pace: Pace = 'background'): Promise<void> {
    const { index, frames, fetcher, bytesPerSecond } = this.#options;
    if (bytesPerSecond === 0) return;
    const absent = [...image.frames()].filter((frame) => !frames.hasOrIsSeeded(frame));
    const shouldContinue = (): boolean => isWanted() && !index.isFull;
    await mapLimit(spansOf(absent, MAX_SPAN_BYTES), PACES[pace].spansAtOnce, async (span) => {
      if (!shouldContinue() || span.frames.every((frame) => frames.has(frame))) return;
      await this.#waitForTurn(span.end - span.start, pace, requester.signal);
      if (shouldContinue()) await fetcher.fetchSoon(span.frames, [requester]);
    });
  }

  async #waitForTurn(bytes: number, pace: Pace, signal: AbortSignal): Promise<void> {
    const { fetcher, bytesPerSecond } = this.#options;
    const { speed, yieldsToMisses } = PACES[pace];
    while (yieldsToMisses && performance.now() - fetcher.lastMissAt < QUIET_AFTER_MISS_MS)
      await sleep(QUIET_AFTER_MISS_MS, signal);
    const now = performance.now();
    const turnAt = Math.max(now, this.#nextTurnAt);
    this.#nextTurnAt = turnAt + (bytes / bytesPerSecond / speed) * SECOND_MS;
    await sleep(turnAt - now, signal);
  }
}
