import { sideBySide } from '../../../shared/async.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { TorporError } from '../../../shared/errors.ts';
import { newId } from '../../../shared/ids.ts';
import { log } from '../../../shared/log.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { MINUTE_MS, SECOND_MS } from '../../../shared/units.ts';
import { type Actor, type Caller, isOperator } from '../caller.ts';
import { earlyRead } from '../early-read.ts';
import { hasCredit, isUnlimited, roughBooks, watchAccount } from '../store/credit.ts';
import { recentAccount, recentCards } from './quota-cache.ts';
import { takeRequest } from './request-rate.ts';
import { settleSlots, takeSlots } from './slots.ts';

/** Who starts sandboxes: a `Caller`, or a worker on an account's behalf. */
export interface Starter {
  table: Table;
  /** A template's builder needs credit, but is outside the quota. */
  actor: { account_id: string; kind?: Actor['kind'] };
  requestId: string;
}

/**
 * The admission of every start. It checks the account's credit, has the meter watch the account, and takes a slot of
 * its quota for each sandbox. Then it runs `order`, which stores the order to start them. It refuses with
 * `out_of_credit` or `too_many_requests`, before `order` has run.
 */
export async function admit<T>(starter: Starter, sandboxIds: string[], order: () => Promise<T>): Promise<T> {
  if (sandboxIds.length === 0) return order();
  await admitStart(starter);
  return starter.actor.kind === 'builder' ? order() : withinQuota(starter, sandboxIds, order);
}

/** `admit`, for a worker that starts a stored sandbox outside any request. */
export function admitSandbox<T>(table: Table, item: SandboxItem, order: () => Promise<T>): Promise<T> {
  const actor: Starter['actor'] = { account_id: item.account_id, kind: item.builds ? 'builder' : undefined };
  return admit({ table, actor, requestId: newId('req') }, [item.id], order);
}

const creditRead = /* @__PURE__ */ earlyRead(async (table, accountId: string) => {
  const reads = [recentAccount(table, accountId), recentCards(table), roughBooks(table, accountId)] as const;
  return hasCredit(table, ...(await Promise.all(reads)));
});

/** Begins the reads of the request's `admit`. */
export function readAdmissionEarly({ table, actor }: Starter): void {
  // It only fills the cache. A failure is met again by whoever needs the account.
  recentAccount(table, actor.account_id).catch(() => {});
  if (!isUnlimited(actor.account_id)) creditRead.begin(table, actor.account_id);
}

/** The first half of `admit`. It refuses if the account has no credit. */
export async function admitStart({ table, actor }: Starter): Promise<void> {
  if (isUnlimited(actor.account_id)) return;
  const [isAdmitted] = await sideBySide([
    creditRead.take(table, actor.account_id),
    watchAccount(table, actor.account_id),
  ]);
  if (!isAdmitted) {
    const message = 'This account has no credit left. Its sandboxes are kept: ask the operator for a grant.';
    throw new TorporError('out_of_credit', message);
  }
}

/** The second half of `admit`. It runs `order` unless these sandboxes would pass the account's quota. */
export async function withinQuota<T>(starter: Starter, sandboxIds: string[], order: () => Promise<T>): Promise<T> {
  const { table, actor, requestId } = starter;
  const limit = (await recentAccount(table, actor.account_id)).concurrent_sandboxes;
  if (limit === undefined) return order();
  await takeSlots(table, actor.account_id, { id: requestId, sandboxIds, limit });
  try {
    return await order();
  } finally {
    await settleSlots(table, actor.account_id, requestId).catch((error: unknown) => {
      log.warn('left quota slots to lapse', { request_id: requestId, error });
    });
  }
}

/** Requests a minute. Operator keys have no limit, so that a quota can always be undone. */
export async function rateLimitOf(caller: Caller): Promise<number | undefined> {
  return isOperator(caller)
    ? undefined
    : (await recentAccount(caller.table, caller.actor.account_id)).requests_per_minute;
}

/** Refuses a request that is over the account's rate. */
export async function admitRequest(caller: Caller): Promise<void> {
  const { table, actor } = caller;
  const limit = await rateLimitOf(caller);
  if (limit === undefined || (await takeRequest(table, actor.account_id, limit))) return;
  throw new TorporError('too_many_requests', `This account may make ${limit} requests a minute. Slow down.`, {
    quota: 'requests_per_minute',
    limit,
    retry_after_seconds: Math.ceil(MINUTE_MS / limit / SECOND_MS),
  });
}
