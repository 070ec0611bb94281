import { mapLimit } from '../../../shared/async.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { log } from '../../../shared/log.ts';
import type { StandingEntry } from '../../../shared/store/counts.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { deleteRecordIfDue, ONCE_DUE } from '../../control/store/idempotency.ts';
import { RETENTION_DUE, RETENTION_PREFIX } from '../../control/store/retention.ts';
import { allUnsettled, COUNTS_PREFIX } from '../../control/store/totals.ts';
import { dueKeys, earliestDue, inFairOrder } from '../due-keys.ts';
import { expireSandboxes } from './expire.ts';
import { COUNTS_DUE, canSettle, settleBatch } from './settle.ts';

/** No new step begins after this long. What is left waits for the next pass. */
const BUDGET_MS = 15 * SECOND_MS;
/** Deleting sandboxes has this long of its own, after the other work. */
const EXPIRY_BUDGET_MS = 10 * SECOND_MS;
const AT_ONCE = 8;

async function accountsToSettle(table: Table, now: number): Promise<string[]> {
  const due = await dueKeys(table, COUNTS_DUE, now);
  const ids = new Set(due.map(({ pk }) => pk.slice(COUNTS_PREFIX.length)));
  await mapLimit(allUnsettled(), AT_ONCE, async (query) => {
    for await (const entry of table.query<StandingEntry>(query)) if (canSettle(entry)) ids.add(entry.account_id);
  });
  return [...ids];
}

/** The sandboxes whose items may be due for deletion, by account. */
async function sandboxesToExpire(table: Table, now: number): Promise<Map<string, string[]>> {
  const byAccount = new Map<string, string[]>();
  for (const { pk, sk } of await dueKeys(table, RETENTION_DUE, now)) {
    if (!pk.startsWith(RETENTION_PREFIX)) continue;
    const accountId = pk.slice(RETENTION_PREFIX.length);
    const ids = byAccount.get(accountId) ?? [];
    ids.push(sk);
    byAccount.set(accountId, ids);
  }
  return byAccount;
}

export async function bookkeepingDueAt(table: Table): Promise<number> {
  return (await accountsToSettle(table, Date.now())).length > 0 ? 0 : earliestDue(table, ONCE_DUE, RETENTION_DUE);
}

/** Keeps accounts' totals cheap to read, and removes idempotency records and sandboxes that have had their time. */
export async function runBookkeeping(
  { table }: { table: Table },
  now: number = Date.now(),
): Promise<{ failed: number }> {
  const startedAt = performance.now();
  const elapsedMs = (): number => Math.round(performance.now() - startedAt);
  let deadlineMs = BUDGET_MS;
  const hasTime = (): boolean => elapsedMs() < deadlineMs;
  let failed = 0;
  /** `step` gives `true` to be called again. */
  const each = <T>(items: T[], what: string, step: (item: T) => Promise<unknown>): Promise<unknown> =>
    mapLimit(inFairOrder(items), AT_ONCE, async (item) => {
      try {
        while (hasTime() && (await step(item)));
      } catch (error) {
        failed++;
        log.warn(`could not ${what}; it stays due`, { item, error });
      }
    });
  const [accounts, records] = await Promise.all([accountsToSettle(table, now), dueKeys(table, ONCE_DUE, now)]);
  await Promise.all([
    each(accounts, "settle an account's counts", (id) => settleBatch(table, id, () => now + elapsedMs())),
    each(records, 'remove an idempotency record', (key) => deleteRecordIfDue(table, key, now)),
  ]);
  // This writes the counts too, and would make the settling lose its races if the two ran side by side.
  deadlineMs = elapsedMs() + EXPIRY_BUDGET_MS;
  const expiring = await sandboxesToExpire(table, now);
  await each([...expiring.keys()], "delete an account's ended sandboxes", (id) =>
    expireSandboxes(table, id, inFairOrder(expiring.get(id) ?? []), { now, hasTime }),
  );
  return { failed };
}
