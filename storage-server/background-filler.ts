import { mapLimit, sleep } from '../shared/async.ts';
import type { Frame } from '../shared/snapshots/frames.ts';
import { type Span, spansOf } from '../shared/snapshots/packs.ts';
import { perCore } from '../shared/system/cores.ts';
import { MIB, PAGE_BYTES, SECOND_MS } from '../shared/units.ts';
import type { CacheIndex } from './cache-index.ts';
import { type Fetcher, MAX_SPAN_BYTES } from './fetcher.ts';
import type { FrameCache } from './frame-cache.ts';
import type { Requester } from './requester.ts';

const SPANS_IN_A_HURRY = perCore(4, 16, 64);
/** `speed` multiplies the host's limit. A guess costs only its download until the guest needs it. */
const PACES = {
  background: { spansAtOnce: 3, speed: 1, isGuess: false, maxBytes: Number.POSITIVE_INFINITY },
  eager: { spansAtOnce: SPANS_IN_A_HURRY, speed: 8, isGuess: false, maxBytes: Number.POSITIVE_INFINITY },
  guess: { spansAtOnce: SPANS_IN_A_HURRY, speed: 8, isGuess: true, maxBytes: perCore(16, 32, 512) * MIB },
};
export type Pace = keyof typeof PACES;

/** Each span comes where its first frame is in `frames`. */
function spansInOrder(frames: Frame[]): Span[] {
  const places = new Map(frames.map((frame, place) => [frame, place]));
  const placeOf = (span: Span): number => Math.min(...span.frames.map((frame) => places.get(frame) as number));
  const spans = spansOf(frames, MAX_SPAN_BYTES).map((span) => ({ span, place: placeOf(span) }));
  return spans.sort((a, b) => a.place - b.place).map(({ span }) => span);
}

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
    const { spansAtOnce, isGuess, maxBytes } = PACES[pace];
    const absent = wanted.filter((frame) => !frames.hasOrIsSeeded(frame) && !(isGuess && fetcher.isPending(frame)));
    let bytes = 0;
    const shouldContinue = (): boolean => isWanted() && !index.isFull;
    await mapLimit(spansInOrder(absent), spansAtOnce, async (span) => {
      if (bytes >= maxBytes || !shouldContinue() || span.frames.every((frame) => frames.has(frame))) return;
      bytes += span.end - span.start;
      // Unpacking is most of the work, so the limit counts unpacked bytes.
      const rawBytes = span.frames.reduce((sum, { pages }) => sum + pages * PAGE_BYTES, 0);
      await this.#waitForTurn(isGuess ? span.end - span.start : rawBytes, pace, requester.signal);
      if (shouldContinue()) await fetcher[isGuess ? 'fetchOnGuess' : 'fetchSoon'](span.frames, [requester]);
    });
  }

  async #waitForTurn(bytes: number, pace: Pace, signal: AbortSignal): Promise<void> {
    const now = performance.now();
    const turnAt = Math.max(now, this.#nextTurnAt);
    this.#nextTurnAt = turnAt + (bytes / this.#options.bytesPerSecond / PACES[pace].speed) * SECOND_MS;
    await sleep(turnAt - now, signal);
  }
}
