import assert from 'node:assert';
import type { Table } from '../../../../shared/aws/table.ts';
import { TorporError } from '../../../../shared/errors.ts';
import type { Route } from '../../../../shared/http/route.ts';
import { newId } from '../../../../shared/ids.ts';
import { CLOCK_SKEW_MAX_MS } from '../../../../shared/limits.ts';
import { log } from '../../../../shared/log.ts';
import { aside } from '../../../../shared/request.ts';
import type { Attempt } from '../../../control/idempotency/attempt.ts';
import type { RequestKeys } from '../../../control/idempotency/keys.ts';
import { ATTEMPT_LEASE_MS, type OnceRecord, writeRecord } from '../../../control/store/idempotency.ts';

const RENEW_EVERY_MS = ATTEMPT_LEASE_MS / 5;
/** An attempt writes only this long after it sent its last renewal that was accepted. */
const SAFE_MS = ATTEMPT_LEASE_MS / 3;
// The last write has to land before anyone else may take the record.
assert(SAFE_MS + CLOCK_SKEW_MAX_MS < ATTEMPT_LEASE_MS);

/** One attempt's hold on the record of its request. */
export class AttemptLease implements Attempt {
  readonly keys: RequestKeys;
  readonly isRetry: boolean;
  seed: string;
  verdict: Attempt['verdict'];
  bodyDigest: string | undefined;
  readonly #table: Table;
  readonly #record: OnceRecord;
  readonly #timer: NodeJS.Timeout;
  readonly #once: Route['once'];
  #renewedAt: number;

  constructor(table: Table, keys: RequestKeys, record: OnceRecord, once: Route['once']) {
    this.keys = keys;
    this.isRetry = record.begun_by !== record.holder;
    this.seed = record.seed;
    this.#table = table;
    this.#record = record;
    this.#once = once;
    this.#renewedAt = record.lease_expires_at - ATTEMPT_LEASE_MS;
    // If these fail, the next write finds out.
    this.#timer = setInterval(() => this.#renew().catch(() => {}), RENEW_EVERY_MS).unref();
  }

  /** Throws if another attempt may have taken over. */
  async fence(): Promise<void> {
    if (Date.now() - this.#renewedAt > SAFE_MS) await this.#renew();
  }

  async reseed(): Promise<void> {
    const seed = newId();
    await this.#renew(seed);
    this.seed = seed;
  }

  /** Lets go. If that cannot be stored the lease runs out, and a retry finds what was done. */
  async end(outcome: { answer?: Buffer; didNothing?: boolean }): Promise<void> {
    clearInterval(this.#timer);
    // A `resumable` refusal may follow work that was undone, whose ids are spent, so its retry always looks.
    const didNothing = this.verdict
      ? this.verdict === 'nothing-done'
      : this.#once === 'unrepeatable' && outcome.didNothing;
    const isFresh = didNothing && !this.isRetry;
    await this.#write(
      { answer: outcome.answer, lease_expires_at: 0 },
      isFresh ? ['holder', 'begun_by'] : ['holder'],
    ).catch((error: unknown) => log.warn('left the lease on an idempotency key to run out', { error }));
  }

  async #renew(seed?: string): Promise<void> {
    const now = Date.now();
    if (!(await this.#write({ seed, lease_expires_at: now + ATTEMPT_LEASE_MS }))) {
      throw new TorporError('outcome_unknown', 'A later attempt with this Idempotency-Key has taken over.');
    }
    this.#renewedAt = Math.max(this.#renewedAt, now);
  }

  #write(fields: Parameters<typeof writeRecord>[3], removed?: Parameters<typeof writeRecord>[4]): Promise<boolean> {
    return aside(() => writeRecord(this.#table, this.#record, this.#record.holder as string, fields, removed));
  }
}
