import { setMaxListeners } from 'node:events';
import { TorporError } from '../shared/errors.ts';
import { SECOND_MS } from '../shared/units.ts';

/** A read that has waited this long is reported even though no request has failed yet. */
const STUCK_AFTER_MS = 10 * SECOND_MS;

/** A read that is waiting for the bucket. */
export interface Wait {
  startedAt: number;
  lastError(): string | undefined;
}

/** A volume as the fetcher sees it: its request counters, its waiting reads, and the signal that cancels them. */
export class Requester {
  fetchedBytes = 0;
  requests = 0;
  misses = 0;
  readonly waits = new Set<Wait>();
  readonly #ending = new AbortController();
  readonly signal = this.#ending.signal;

  constructor() {
    setMaxListeners(0, this.signal);
  }

  /** Says why a read is stuck, if one is. */
  get problem(): string | undefined {
    for (const wait of this.waits) {
      const isSlow = performance.now() - wait.startedAt > STUCK_AFTER_MS;
      const why = wait.lastError() ?? (isSlow ? 'the bucket has not answered' : undefined);
      if (why) return `A read is waiting for snapshot data: ${why}`;
    }
    return undefined;
  }

  async count(request: Promise<Buffer | undefined>): Promise<Buffer | undefined> {
    this.requests++;
    const bytes = await request;
    this.fetchedBytes += bytes?.length ?? 0;
    return bytes;
  }

  /** Fails the waiting reads, and cancels the queued requests. */
  end(): void {
    this.#ending.abort(new TorporError('wrong_state', 'The volume was detached.'));
  }
}
