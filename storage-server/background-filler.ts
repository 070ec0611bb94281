import { mapLimit, sleep } from '../shared/async.ts';
import type { Frame } from '../shared/snapshots/frames.ts';
import { type Span, spansOf } from '../shared/snapshots/packs.ts';
import { perCore } from '../shared/system/cores.ts';
import { SECOND_MS } from '../shared/units.ts';
import type { CacheIndex } from './cache-index.ts';
import { type Fetcher, MAX_SPAN_BYTES } from './fetcher.ts';
import type { FrameCache } from './frame-cache.ts';
import type { Requester } from './requester.ts';

/** `speed` multiplies the host's limit. */
const PACES = {
  background: { spansAtOnce: 3, speed: 1 },
  eager: { spansAtOnce: perCore(4, 16, 64), speed: 8 },
};
export type Pace = keyof typeof PACES;

export interface FillerOptions {
  index: CacheIndex;
  frames: FrameCache;
  fetcher: Fetcher;
  /** For the whole host. */
  bytesPerSecond: number;
}

/** Downloads frames in the background, so that a running guest stops depending on the bucket. A miss overtakes it. */
export class BackgroundFiller {
  readonly #options: FillerOptions;
  #nextTurnAt = 0;

  constructor(options: FillerOptions) {
    this.#options = options;
  }

  /** Keeps roughly to the order of `wanted`. Stops early when the cache is full or `isWanted` gives false. Rejects when the requester is cancelled. */
  async fill(wanted: Frame[], requester: Requester, isWanted: () => boolean, pace: Pace): Promise<void> {
    const { index, frames, fetcher, bytesPerSecond } = this.#options;
    if (bytesPerSecond === 0) return;
    const absent = wanted.filter((frame) => !frames.hasOrIsSeeded(frame));
    const places = new Map(absent.map((frame, place) => [frame, place]));
    const placeOf = (span: Span): number => Math.min(...span.frames.map((frame) => places.get(frame) as number));
    const spans = spansOf(absent, MAX_SPAN_BYTES).map((span) => ({ span, place: placeOf(span) }));
    const shouldContinue = (): boolean => isWanted() && !index.isFull;
    await mapLimit(
      spans.sort((a, b) => a.place - b.place),
      PACES[pace].spansAtOnce,
      async ({ span }) => {
        if (!shouldContinue() || span.frames.every((frame) => frames.has(frame))) return;
        await this.#waitForTurn(span.end - span.start, pace, requester.signal);
        if (shouldContinue()) await fetcher.fetchSoon(span.frames, [requester]);
      },
    );
  }

  async #waitForTurn(bytes: number, pace: Pace, signal: AbortSignal): Promise<void> {
    const now = performance.now();
    const turnAt = Math.max(now, this.#nextTurnAt);
    this.#nextTurnAt = turnAt + (bytes / this.#options.bytesPerSecond / PACES[pace].speed) * SECOND_MS;
    await sleep(turnAt - now, signal);
  }
}
