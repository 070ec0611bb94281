import { mapLimit } from '../../../shared/async.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { integerSetting } from '../../../shared/config.ts';
import { log } from '../../../shared/log.ts';
import { deleteTrail, ENDED_DUE, LONG_DUE, TRAIL_PREFIX, trimTrail } from '../../../shared/store/audit.ts';
import { ARRIVALS_DUE, ARRIVALS_PREFIX } from '../../../shared/store/ledger.ts';
import { deleteSamples } from '../../../shared/store/samples.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { DAY_MS, SECOND_MS } from '../../../shared/units.ts';
import type { Services } from '../../control/services.ts';
import { ACCOUNT_PREFIX } from '../../control/store/accounts.ts';
import { WATCH_DUE, watchAccount } from '../../control/store/credit.ts';
import { rateCards } from '../../control/store/rates.ts';
import { retentionKey, scheduleDeletion } from '../../control/store/retention.ts';
import { dueKeys, earliestDue, inFairOrder } from '../due-keys.ts';
import { accountsOnHosts, enforceCredit } from './enforcement.ts';
import { fileBatch } from './filing.ts';

const AUDIT_RETENTION_DAYS = 30;
/** Filing and deleting stop after this long, so that a backlog never holds up the next check of credit. */
const BACKLOG_BUDGET_MS = 20 * SECOND_MS;
/** An account with more to file goes on in the next pass, after the others have had their turn. */
const BATCHES_PER_ACCOUNT_MAX = 25;
const AT_ONCE = 8;

/** The ids in the keys that are due by `until`, oldest first. The index only suggests. */
async function dueIds(table: Table, due: string, prefix: string, until: number): Promise<string[]> {
  const keys = await dueKeys(table, due, until);
  return [...new Set(keys.map(({ pk }) => pk.slice(prefix.length)))];
}

function auditRetentionMs(): number {
  return integerSetting('TORPOR_AUDIT_RETENTION_DAYS', AUDIT_RETENTION_DAYS) * DAY_MS;
}

/** Gives how many failed. */
async function each(ids: string[], what: string, work: (id: string) => Promise<unknown>): Promise<number> {
  let failed = 0;
  await mapLimit(ids, AT_ONCE, (id) =>
    work(id).catch((error: unknown) => {
      failed++;
      log.warn(`could not ${what}; it stays due`, { id, error });
    }),
  );
  return failed;
}

/** Credit runs out with no write to show it, so the check is due for as long as any account is watched. */
export async function creditDueAt(table: Table): Promise<number> {
  const isNeeded = Number.isFinite(await earliestDue(table, WATCH_DUE)) || (await accountsOnHosts(table)).length > 0;
  return isNeeded ? 0 : Number.POSITIVE_INFINITY;
}

/** Pauses what is out of credit. Gives how many accounts could not be checked. */
export async function checkCredit(services: Services, now: number = Date.now()): Promise<number> {
  const { table } = services;
  const watched = await dueIds(table, WATCH_DUE, ACCOUNT_PREFIX, Number.MAX_SAFE_INTEGER);
  const cards = watched.length > 0 ? await rateCards(table) : [];
  const unchecked = await each(watched, 'check an account', (id) => enforceCredit(services, id, cards, now));
  // However an account lost its watch, it is not left to run unchecked.
  const known = new Set(watched);
  const unwatched = (await accountsOnHosts(table)).filter((id) => !known.has(id));
  const stillUnwatched = await each(unwatched, 'watch an account', async (id) => {
    await watchAccount(table, id, now);
    await enforceCredit(services, id, await rateCards(table), now);
  });
  return unchecked + stillUnwatched;
}

export async function filingDueAt(table: Table): Promise<number> {
  const [waiting, ended] = await Promise.all([
    earliestDue(table, ARRIVALS_DUE, LONG_DUE),
    earliestDue(table, ENDED_DUE),
  ]);
  return Math.min(waiting, ended + auditRetentionMs());
}

/** Files finished runs, and trims and deletes audit trails. Gives how many steps failed. */
export async function runFiling(table: Table, now: number = Date.now()): Promise<number> {
  const deadline = performance.now() + BACKLOG_BUDGET_MS;
  const hasTime = (): boolean => performance.now() < deadline;
  const inTime = (ids: string[], what: string, work: (id: string) => Promise<unknown>): Promise<number> =>
    each(inFairOrder(ids), what, async (id) => hasTime() && work(id));
  const keptSince = now - auditRetentionMs();
  const [behind, long, ended] = await Promise.all([
    dueIds(table, ARRIVALS_DUE, ARRIVALS_PREFIX, now),
    dueIds(table, LONG_DUE, TRAIL_PREFIX, now),
    dueIds(table, ENDED_DUE, TRAIL_PREFIX, keptSince),
  ]);
  // The three share the time, so a backlog of one kind holds up no other.
  const failures = await Promise.all([
    inTime(behind, 'file runs', async (id) => {
      for (let batch = 0; batch < BATCHES_PER_ACCOUNT_MAX && hasTime(); batch++) {
        if (!(await fileBatch(table, id))) break;
      }
    }),
    inTime(long, 'trim an audit trail', (id) => trimTrail(table, id)),
    inTime(ended, 'delete an audit trail', async (id) => {
      const item = await getSandbox(table, id);
      if (item && !(await table.get(retentionKey(item.account_id, id)))) await scheduleDeletion(table, item);
      await deleteSamples(table, id);
      await deleteTrail(table, id);
    }),
  ]);
  return failures.reduce((sum, failed) => sum + failed);
}

export async function runMetering(services: Services, now: number = Date.now()): Promise<{ failed: number }> {
  return { failed: (await checkCredit(services, now)) + (await runFiling(services.table, now)) };
}
