// A token bucket as one number: the time up to which the account has used its allowance. Each request moves it on by
// its share of a minute, and it may be at most a minute ahead of the clock.
import { ITEM_VERSION, type Key, newWriteId, type Table } from '../../../shared/aws/table.ts';
import { MINUTE_MS } from '../../../shared/units.ts';
import { accountPartition } from '../store/accounts.ts';

const USEC_PER_MS = 1000;
const MINUTE_USEC = MINUTE_MS * USEC_PER_MS;

const allowanceKey = (accountId: string): Key => ({ pk: accountPartition(accountId), sk: 'ALLOWANCE' });

/** Takes one request from the allowance, if there is one left. A refusal takes nothing. */
export async function takeRequest(
  table: Table,
  accountId: string,
  perMinute: number,
  now: number = Date.now(),
): Promise<boolean> {
  const key = allowanceKey(accountId);
  const nowUsec = now * USEC_PER_MS;
  const step = Math.floor(MINUTE_USEC / perMinute);
  // A repeat of either write finds its own id, and so neither takes a second share nor is refused for the first.
  const id = newWriteId();
  const landed = ({ write_id }: { write_id?: string }): boolean => write_id === id;
  const fromUsed = (): Promise<unknown> =>
    table.update(key, 'SET #write_id = :id ADD #used_until_usec :step', {
      condition: '#used_until_usec BETWEEN :now AND :latest AND NOT #write_id = :id',
      values: { ':step': step, ':now': nowUsec, ':latest': nowUsec + MINUTE_USEC - step, ':id': id },
      landed,
    });
  const fromFull = (): Promise<unknown> =>
    table.update(key, 'SET #used_until_usec = :next, #write_id = :id, #v = :version', {
      condition: 'attribute_not_exists(#pk) OR #used_until_usec < :now',
      values: { ':next': nowUsec + step, ':now': nowUsec, ':id': id, ':version': ITEM_VERSION },
      landed,
    });
  // Most accounts are far below their rate, so the bucket is usually full.
  return ((await fromFull()) ?? (await fromUsed())) !== undefined;
}

export async function refillRequests(table: Table, accountId: string): Promise<void> {
  await table.delete(allowanceKey(accountId));
}
