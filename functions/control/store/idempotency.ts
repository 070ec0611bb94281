// The record of one Idempotency-Key. An attempt at its request holds it under a lease, so attempts never overlap.
import type { LeaseFormat } from '../../../shared/aws/lease.ts';
import { shardOf } from '../../../shared/aws/shards.ts';
import { ITEM_VERSION, type Key, type Table } from '../../../shared/aws/table.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { DAY_MS, SECOND_MS } from '../../../shared/units.ts';

/** A record is kept this long after its newest attempt began. */
export const RECORD_KEPT_MS = DAY_MS;
export const ATTEMPT_LEASE_MS = scaled(15 * SECOND_MS);
/** The partitions of `by_due` that name records, by when they may go. */
export const ONCE_DUE = 'ONCE';

export interface OnceRecord extends Key {
  /** A keyed hash of the request. */
  fingerprint: string;
  /** A ULID. The ids of what the request makes are derived from it. */
  seed: string;
  /** The id of the first request that may have done something. */
  begun_by?: string;
  /** The id of the request whose attempt is under way. */
  holder?: string;
  lease_expires_at: number;
  /** Sealed under a key that only the client can supply. */
  answer?: Uint8Array;
}

export const ATTEMPT_LEASE: LeaseFormat<OnceRecord> = {
  holder: 'holder',
  expiresAt: 'lease_expires_at',
  durationMs: ATTEMPT_LEASE_MS,
};

export const onceKey = (digest: string): Key => ({ pk: `ONCE#${digest}`, sk: 'ONCE' });

/** Acquires the lease. Gives `undefined` if the record is another request's, has its answer, or is held. */
export function takeRecord(
  table: Table,
  key: Key,
  attempt: { fingerprint: string; seed: string; holder: string },
  now: number,
): Promise<OnceRecord | undefined> {
  const set = [
    '#fingerprint = :fingerprint, #seed = if_not_exists(#seed, :seed), #begun_by = if_not_exists(#begun_by, :holder)',
    '#holder = :holder, #lease_expires_at = :expires, #due_pk = :due, #due_at = :due_at, #v = :version',
  ];
  const isFree = 'attribute_not_exists(#answer) AND (#lease_expires_at < :now OR #holder = :holder)';
  return table.update<OnceRecord>(key, `SET ${set.join(', ')}`, {
    condition: `attribute_not_exists(#pk) OR (#fingerprint = :fingerprint AND ${isFree})`,
    values: {
      ':fingerprint': attempt.fingerprint,
      ':seed': attempt.seed,
      ':holder': attempt.holder,
      ':now': now,
      ':expires': now + ATTEMPT_LEASE_MS,
      ':due': shardOf(ONCE_DUE, key.pk),
      ':due_at': now + RECORD_KEPT_MS,
      ':version': ITEM_VERSION,
    },
  });
}

export async function deleteRecordIfDue(table: Table, key: Key, now: number): Promise<void> {
  await table.delete(key, { condition: '#due_at <= :now', values: { ':now': now } });
}
