// A frame is in at most one job. A job ends only with its frames in the cache, with damage seen several times, or
// with nobody left who wants it. Any other failure is retried for as long as it takes.
import { backoffMs, sleep } from '../shared/async.ts';
import type { Bucket } from '../shared/aws/bucket.ts';
import { hasCode, messageOf } from '../shared/errors.ts';
import { log } from '../shared/log.ts';
import { DAMAGE_ATTEMPTS } from '../shared/snapshots/fetch-manifest.ts';
import { damagedFrame, type Frame, openFrame } from '../shared/snapshots/frames.ts';
import { packKey } from '../shared/snapshots/keys.ts';
import { type Span, spansOf, storedBytesOf } from '../shared/snapshots/packs.ts';
import { MIB, SECOND_MS } from '../shared/units.ts';
import type { Demand, Wait } from './demand.ts';
import type { FrameCache } from './frame-cache.ts';
import type { Hedger } from './hedger.ts';
import { Unpacker } from './unpacker.ts';

/** Takes about half as long to arrive as its first byte does. */
export const MAX_SPAN_BYTES = 2 * MIB;
/** Misses do not queue, so they may take the count past this. */
const MAX_JOBS_AT_ONCE = 48;
const FIRST_RETRY_MS = 50;
const MAX_RETRY_MS = 2 * SECOND_MS;

interface Job {
  span: Span;
  /** Counts up, so that what was asked for first is unpacked first. */
  number: number;
  /** The frames that a read waits for. */
  urgent: Set<string>;
  demands: Set<Demand>;
  /** The frames that have not arrived, each with the function that settles its promise. */
  left: Map<Frame, (error?: unknown) => void>;
  lastError?: string;
}

interface Coming {
  key: string;
  job: Job;
  arrival: Promise<void>;
}

function keyOf(frame: Frame): string {
  return `${frame.pack}@${frame.offset}`;
}

function haveAllEnded(demands: Iterable<Demand>): boolean {
  return [...demands].every((demand) => demand.signal.aborted);
}

/** Brings frames from the bucket into the cache. */
export class Fetcher {
  /** When a guest last had to wait, on the clock of `performance.now`. */
  lastMissAt = Number.NEGATIVE_INFINITY;
  readonly #bucket: Bucket;
  readonly #cache: FrameCache;
  readonly #hedger: Hedger;
  readonly #coming = new Map<string, Coming>();
  readonly #queued = new Set<Job>();
  readonly #unpacker = new Unpacker();
  #running = 0;
  #jobsMade = 0;

  constructor(bucket: Bucket, cache: FrameCache, hedger: Hedger) {
    this.#bucket = bucket;
    this.#cache = cache;
    this.#hedger = hedger;
  }

  isComing(frame: Frame): boolean {
    return this.#coming.has(keyOf(frame));
  }

  /** Fetches frames that a read waits for, ahead of all else. Fails on damage, or when all `demands` have ended. */
  async fetchNow(frames: Frame[], demands: readonly Demand[]): Promise<void> {
    this.lastMissAt = performance.now();
    const coming = this.#enqueue(frames, demands);
    for (const { job, key } of coming) {
      job.urgent.add(key);
      this.#start(job);
      this.#unpacker.hurry(key);
    }
    const lastError = (): string | undefined => coming.find(({ job }) => job.lastError)?.job.lastError;
    const wait: Wait = { startedAt: performance.now(), lastError };
    for (const demand of demands) {
      demand.misses++;
      demand.waits.add(wait);
    }
    try {
      await this.#arrival(coming, demands);
    } finally {
      for (const demand of demands) demand.waits.delete(wait);
    }
  }

  /** Fetches frames that may be needed, in their turn. It never fails: a read of a damaged frame will. */
  async fetchSoon(frames: Frame[], demands: readonly Demand[]): Promise<void> {
    const fetch = async (wanted: Frame[]): Promise<void> => {
      const coming = this.#enqueue(wanted, demands);
      this.#startQueued();
      await this.#arrival(coming, demands);
    };
    // What is surely absent goes out at once, without waiting for local files to be checked.
    const absent = frames.filter((frame) => !this.#cache.mayHave(frame));
    const unchecked = frames.filter((frame) => this.#cache.mayHave(frame) && !this.#cache.hasOrIsSeeded(frame));
    await Promise.allSettled([fetch(absent), this.#cache.missing(unchecked).then(fetch)]);
  }

  #arrival(coming: Coming[], demands: readonly Demand[]): Promise<void> {
    let giveUp = (): void => {};
    return new Promise<void>((resolve, reject) => {
      giveUp = () => {
        if (haveAllEnded(demands)) reject(demands[0]?.signal.reason);
      };
      for (const { signal } of demands) signal.addEventListener('abort', giveUp);
      giveUp();
      Promise.all(coming.map(({ arrival }) => arrival)).then(() => resolve(), reject);
    }).finally(() => {
      for (const { signal } of demands) signal.removeEventListener('abort', giveUp);
    });
  }

  #enqueue(frames: Frame[], demands: readonly Demand[]): Coming[] {
    const wanted = frames.filter((frame) => !this.#cache.has(frame));
    const fresh = wanted.filter((frame) => !this.#coming.has(keyOf(frame)));
    for (const span of spansOf(fresh, MAX_SPAN_BYTES)) {
      const job: Job = { span, number: this.#jobsMade++, urgent: new Set(), demands: new Set(), left: new Map() };
      for (const frame of span.frames) {
        const arrival = new Promise<void>((resolve, reject) => {
          job.left.set(frame, (error) => {
            job.left.delete(frame);
            this.#coming.delete(keyOf(frame));
            if (error) reject(error);
            else resolve();
          });
        });
        this.#coming.set(keyOf(frame), { key: keyOf(frame), job, arrival });
      }
      this.#queued.add(job);
    }
    const coming = wanted.map((frame) => this.#coming.get(keyOf(frame)) as Coming);
    for (const { job } of coming) for (const demand of demands) job.demands.add(demand);
    return coming;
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
    void this.#run(job).finally(() => {
      this.#running--;
      this.#startQueued();
    });
  }

  async #run(job: Job): Promise<void> {
    const failAll = (error: unknown): void => {
      for (const settle of [...job.left.values()]) settle(error);
    };
    for (let attempt = 0, damaged = 0; job.left.size > 0; attempt++) {
      if (haveAllEnded(job.demands)) return failAll(new Error('Nobody wants the frame any more.'));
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
      await Promise.all([...job.demands].map((demand) => demand.count(request)));
      return request;
    };
    const bytes = await this.#hedger.run(get, () => job.urgent.size > 0);
    let damage: unknown;
    const unpack = async (frame: Frame, settle: () => void): Promise<void> => {
      if (haveAllEnded(job.demands)) return;
      if (!bytes) throw damagedFrame(frame, 'is not in the bucket');
      const raw = await openFrame(frame, storedBytesOf(frame, bytes, start)).catch((error: unknown) => {
        damage = error;
      });
      if (!raw || haveAllEnded(job.demands)) return;
      await this.#cache.put(frame, raw);
      settle();
    };
    const work = new Map([...job.left].map(([frame, settle]) => [keyOf(frame), () => unpack(frame, settle)]));
    await this.#unpacker.run(job.number, work, job.urgent);
    if (damage) throw damage;
  }
}
