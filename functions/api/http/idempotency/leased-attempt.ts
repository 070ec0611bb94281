import assert from 'node:assert';
import { Lease, LeaseLost } from '../../../../shared/aws/lease.ts';
import type { Table } from '../../../../shared/aws/table.ts';
import { TorporError } from '../../../../shared/errors.ts';
import type { Route } from '../../../../shared/http/route.ts';
import { newId } from '../../../../shared/ids.ts';
import { CLOCK_SKEW_MAX_MS } from '../../../../shared/limits.ts';
import { log } from '../../../../shared/log.ts';
import type { Attempt } from '../../../control/idempotency/attempt.ts';
import type { RequestKeys } from '../../../control/idempotency/keys.ts';
import { ATTEMPT_LEASE, ATTEMPT_LEASE_MS, type OnceRecord } from '../../../control/store/idempotency.ts';

/** An attempt writes only this long after it sent its last renewal that was accepted. */
const SAFE_MS = ATTEMPT_LEASE_MS / 3;
// The last write has to land before anyone else may take the record.
assert(SAFE_MS + CLOCK_SKEW_MAX_MS < ATTEMPT_LEASE_MS);

/** One attempt at a request, which holds the lease on that request's record. */
export class LeasedAttempt implements Attempt {
  readonly keys: RequestKeys;
  readonly isRetry: boolean;
  seed: string;
  verdict: Attempt['verdict'];
  bodyDigest: string | undefined;
  readonly #lease: Lease<OnceRecord>;
  readonly #once: Route['once'];

  constructor(table: Table, keys: RequestKeys, record: OnceRecord, once: Route['once']) {
    this.keys = keys;
    this.isRetry = record.begun_by !== record.holder;
    this.seed = record.seed;
    this.#lease = new Lease(table, ATTEMPT_LEASE, record).keepRenewing();
    this.#once = once;
  }

  /** Throws if another attempt may have taken over. */
  async fence(): Promise<void> {
    const renewedAt = this.#lease.item.lease_expires_at - ATTEMPT_LEASE_MS;
    if (Date.now() - renewedAt > SAFE_MS) await this.#renew();
  }

  async reseed(): Promise<void> {
    const seed = newId();
    await this.#renew({ seed });
    this.seed = seed;
  }

  /** Releases the lease. If that cannot be stored the lease expires, and a retry finds what was done. */
  async end(outcome: { answer?: Buffer; didNothing?: boolean }): Promise<void> {
    // A `resumable` refusal may follow work that was undone, whose ids are spent, so its retry always looks.
    const didNothing = this.verdict
      ? this.verdict === 'nothing-done'
      : this.#once === 'unrepeatable' && outcome.didNothing;
    const isFresh = didNothing && !this.isRetry;
    await this.#lease
      .release({ answer: outcome.answer, lease_expires_at: 0, ...(isFresh && { begun_by: undefined }) })
      .catch((error: unknown) => log.warn('left the lease on an idempotency key to run out', { error }));
    this.#lease.abandon();
  }

  async #renew(fields?: Partial<OnceRecord>): Promise<void> {
    await this.#lease.renew(fields).catch((error: unknown) => {
      if (!(error instanceof LeaseLost)) throw error;
      throw new TorporError('outcome_unknown', 'A later attempt with this Idempotency-Key has taken over.');
    });
  }
}
