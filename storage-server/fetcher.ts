// A frame is in at most one job. A job ends only with its frames in the cache, with damage seen several times, or
// with nobody left who wants it. Any other failure is retried for as long as it takes.
import { backoffMs, sleep } from '../shared/async.ts';
import type { Bucket } from '../shared/aws/bucket.ts';
import { hasCode, messageOf } from '../shared/errors.ts';
import { log } from '../shared/log.ts';
import { DAMAGE_ATTEMPTS } from '../shared/snapshots/fetch-manifest.ts';
import { damagedFrame, type Frame, frameKey, openFrame } from '../shared/snapshots/frames.ts';
import { packKey } from '../shared/snapshots/keys.ts';
import { type Span, spansOf, storedBytesOf } from '../shared/snapshots/packs.ts';
import { perCore } from '../shared/system/cores.ts';
import { MIB, SECOND_MS } from '../shared/units.ts';
import { DecompressionQueue } from './decompression-queue.ts';
import type { FrameCache } from './frame-cache.ts';
import type { RequestHedger } from './request-hedger.ts';
import type { Requester, Wait } from './requester.ts';

/** A span of this size downloads in about half the time that its first byte takes. */
export const MAX_SPAN_BYTES = 2 * MIB;
/** A cache miss skips the queue, so misses can exceed this limit. */
const MAX_JOBS_AT_ONCE = perCore(8, 48, 192);
const FIRST_RETRY_MS = 50;
const MAX_RETRY_MS = 2 * SECOND_MS;

interface Job {
  span: Span;
  /** Counts up, so that what was asked for first is unpacked first. */
  number: number;
  /** The frames that a read waits for. */
  urgent: Set<string>;
  requesters: Set<Requester>;
  /** The frames that have not arrived, each with the function that settles its promise. */
  left: Map<Frame, (error?: unknown) => void>;
  lastError?: string;
  /** Whether all who want it only guess that they will, so that it need not be unpacked yet. */
  isGuess: boolean;
  /** Is told when the job no longer counts against the limit: its bytes have come, or it has ended. */
  afterDownload: (() => void)[] | undefined;
}

interface PendingFrame {
  key: string;
  job: Job;
  arrival: Promise<void>;
}

function areAllCancelled(requesters: Iterable<Requester>): boolean {
  return [...requesters].every((requester) => requester.signal.aborted);
}

/** Downloads frames from the bucket into the cache. */
export class Fetcher {
  readonly #bucket: Bucket;
  readonly #cache: FrameCache;
  readonly #hedger: RequestHedger;
  readonly #pending = new Map<string, PendingFrame>();
  readonly #queued = new Set<Job>();
  readonly #decompression = new DecompressionQueue();
  #running = 0;
  #jobsMade = 0;

  constructor(bucket: Bucket, cache: FrameCache, hedger: RequestHedger) {
    this.#bucket = bucket;
    this.#cache = cache;
    this.#hedger = hedger;
  }

  isPending(frame: Frame): boolean {
    return this.#pending.has(frameKey(frame));
  }

  /** Fetches frames that a read waits for, ahead of all else. Fails on damage, or when all `requesters` have ended. */
  async fetchNow(frames: Frame[], requesters: readonly Requester[]): Promise<void> {
    const pending = this.#enqueue(frames, requesters);
    for (const { job, key } of pending) {
      job.urgent.add(key);
      this.#start(job);
      this.#decompression.hurry(key);
    }
    const lastError = (): string | undefined => pending.find(({ job }) => job.lastError)?.job.lastError;
    const wait: Wait = { startedAt: performance.now(), lastError };
    for (const requester of requesters) {
      requester.misses++;
      requester.waits.add(wait);
    }
    try {
      await this.#waitForFrames(pending, requesters);
    } finally {
      for (const requester of requesters) requester.waits.delete(wait);
    }
  }

  /** Queues a prefetch. It never rejects: a damaged frame is reported when it is read. */
  fetchSoon(frames: Frame[], requesters: readonly Requester[]): Promise<void> {
    return this.#unlessLocal(frames, (wanted) => {
      const pending = this.#enqueue(wanted, requesters);
      for (const job of new Set(pending.map(({ job }) => job))) {
        if (job.isGuess) this.#decompression.stopDeferring(job.number);
        job.isGuess = false;
      }
      this.#startQueued();
      return this.#waitForFrames(pending, requesters);
    });
  }

  /** Like `fetchSoon`, for frames that may not be needed. It settles once they are downloaded, and they are unpacked later. */
  fetchOnGuess(frames: Frame[], requesters: readonly Requester[]): Promise<void> {
    return this.#unlessLocal(frames, (wanted) => {
      const pending = this.#enqueue(wanted, requesters, true);
      this.#startQueued();
      const downloads = [...new Set(pending.map(({ job }) => job))].map(
        ({ afterDownload }) => afterDownload && new Promise<void>((resolve) => afterDownload.push(resolve)),
      );
      return Promise.race([Promise.all(downloads), this.#waitForFrames(pending, requesters)]);
    });
  }

  /** What is surely absent goes out at once, without waiting for local files to be checked. */
  async #unlessLocal(frames: Frame[], fetch: (wanted: Frame[]) => Promise<unknown>): Promise<void> {
    const absent = frames.filter((frame) => !this.#cache.mayHave(frame));
    const unchecked = frames.filter((frame) => this.#cache.mayHave(frame) && !this.#cache.hasOrIsSeeded(frame));
    await Promise.allSettled([fetch(absent), this.#cache.missing(unchecked).then(fetch)]);
  }

  #waitForFrames(pending: PendingFrame[], requesters: readonly Requester[]): Promise<void> {
    let giveUp = (): void => {};
    return new Promise<void>((resolve, reject) => {
      giveUp = () => {
        if (areAllCancelled(requesters)) reject(requesters[0]?.signal.reason);
      };
      for (const { signal } of requesters) signal.addEventListener('abort', giveUp);
      giveUp();
      Promise.all(pending.map(({ arrival }) => arrival)).then(() => resolve(), reject);
    }).finally(() => {
      for (const { signal } of requesters) signal.removeEventListener('abort', giveUp);
    });
  }

  #enqueue(frames: Frame[], requesters: readonly Requester[], isGuess = false): PendingFrame[] {
    const wanted = frames.filter((frame) => !this.#cache.has(frame));
    const fresh = wanted.filter((frame) => !this.#pending.has(frameKey(frame)));
    for (const span of spansOf(fresh, MAX_SPAN_BYTES)) {
      const job: Job = {
        span,
        number: this.#jobsMade++,
        urgent: new Set(),
        requesters: new Set(),
        left: new Map(),
        isGuess,
        afterDownload: [],
      };
      for (const frame of span.frames) {
        const arrival = new Promise<void>((resolve, reject) => {
          job.left.set(frame, (error) => {
            job.left.delete(frame);
            this.#pending.delete(frameKey(frame));
            if (error) reject(error);
            else resolve();
          });
        });
        this.#pending.set(frameKey(frame), { key: frameKey(frame), job, arrival });
      }
      this.#queued.add(job);
    }
    const pending = wanted.map((frame) => this.#pending.get(frameKey(frame)) as PendingFrame);
    for (const { job } of pending) for (const requester of requesters) job.requesters.add(requester);
    return pending;
  }

  #startQueued(): void {
    for (const job of this.#queued) {
      if (this.#running >= MAX_JOBS_AT_ONCE) return;
      this.#start(job);
    }
  }

  #start(job: Job): void {
    if (!this.#queued.delete(job)) return;
    this.#running++;
    void this.#run(job).finally(() => this.#endDownload(job));
  }

  #endDownload(job: Job): void {
    const listeners = job.afterDownload;
    if (!listeners) return;
    job.afterDownload = undefined;
    this.#running--;
    this.#startQueued();
    for (const listener of listeners) listener();
  }

  async #run(job: Job): Promise<void> {
    const failAll = (error: unknown): void => {
      for (const settle of [...job.left.values()]) settle(error);
    };
    for (let attempt = 0, damaged = 0; job.left.size > 0; attempt++) {
      if (areAllCancelled(job.requesters)) return failAll(new Error('Nobody wants the frame any more.'));
      try {
        await this.#attempt(job);
      } catch (error) {
        if (job.lastError === undefined) log.warn('could not fetch frames', { pack: job.span.pack, error });
        job.lastError = messageOf(error);
        if (hasCode(error, 'snapshot_damaged') && ++damaged === DAMAGE_ATTEMPTS) return failAll(error);
        await sleep(backoffMs(attempt, FIRST_RETRY_MS, MAX_RETRY_MS));
      }
    }
  }

  /** Settles every good frame, also when a neighbour is damaged. */
  async #attempt(job: Job): Promise<void> {
    const { pack, start, end } = job.span;
    const get = async (signal: AbortSignal): Promise<Buffer | undefined> => {
      const request = this.#bucket.getRange(packKey(pack), [start, end], signal);
      await Promise.all([...job.requesters].map((requester) => requester.count(request)));
      return request;
    };
    const bytes = await this.#hedger.run(get, () => job.urgent.size > 0);
    let damage: unknown;
    const decompress = async (frame: Frame, settle: () => void): Promise<void> => {
      if (areAllCancelled(job.requesters)) return;
      if (!bytes) throw damagedFrame(frame, 'is not in the bucket');
      const raw = await openFrame(frame, storedBytesOf(frame, bytes, start)).catch((error: unknown) => {
        damage = error;
        // The next attempt waits for this one's other frames.
        this.#decompression.stopDeferring(job.number);
        job.isGuess = false;
      });
      if (!raw || areAllCancelled(job.requesters)) return;
      await this.#cache.put(frame, raw);
      settle();
    };
    const work = new Map([...job.left].map(([frame, settle]) => [frameKey(frame), () => decompress(frame, settle)]));
    const unpacking = this.#decompression.run(job.number, work, job.urgent, job.isGuess ? bytes?.length : undefined);
    if (this.#decompression.isDeferred(job.number)) this.#endDownload(job);
    await unpacking;
    if (damage) throw damage;
  }
}
