// Keeps an account within its number of sandboxes at once. The index of active sandboxes lags and knows nothing of
// starts under way, so each start first names its sandboxes on one item, by a conditional write. Names are not removed
// when a sandbox stops. A start that finds no room reads the sandboxes themselves, and drops those that have.

import { mapLimit } from '../../../shared/async.ts';
import type { Generational, Table } from '../../../shared/aws/table.ts';
import { TorporError } from '../../../shared/errors.ts';
import { isStarting } from '../../../shared/lifecycle.ts';
import { ABANDONED_AFTER_MS } from '../../../shared/limits.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { hasUnsavedWork, isInterrupted, isLeaving, stateOf } from '../../../shared/store/sandbox-state.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { accountPartition } from '../store/accounts.ts';
import { listActive, READS_AT_ONCE } from '../store/recent-runs.ts';

/** A race is lost only when another request made progress. */
const ATTEMPTS_MAX = 100;

interface Slot {
  id: string;
  /**
   * Until the request that took it has stored its order or failed, the sandbox's item proves nothing. The same goes for
   * the requests that wake the same sandbox meanwhile, and share the slot.
   */
  pending?: { request_id: string; at: number; shared_with?: string[] };
}

interface Slots extends Generational {
  slots: Slot[];
}

async function getSlots(table: Table, accountId: string): Promise<Slots> {
  const key = { pk: accountPartition(accountId), sk: 'SLOTS' };
  return (await table.get<Slots>(key)) ?? { ...key, generation: 0, slots: [] };
}

/** Whether the guest runs, or can come to run without a request that would ask for a slot. */
function takesSlot(item: SandboxItem | undefined): boolean {
  if (!item || item.builds) return false;
  const state = stateOf(item);
  // An interrupted one carries on if its host returns, and a drain's pause is followed by a start on another host.
  const order = isInterrupted(state) ? state.interrupted : state;
  const { status } = order;
  if (status === 'paused') return isLeaving(order);
  // A pause can fail until the guest has been captured.
  if (status === 'pausing') return isLeaving(order) || (hasUnsavedWork(state) && !item.frozen);
  return status === 'running' || isStarting(status);
}

const isPending = ({ pending }: Slot): boolean => pending !== undefined && Date.now() - pending.at < ABANDONED_AFTER_MS;

const requestsOf = ({ pending }: Slot): string[] =>
  pending ? [pending.request_id, ...(pending.shared_with ?? [])] : [];

function heldBy({ id, pending }: Slot, [request_id, ...shared_with]: string[]): Slot {
  return pending && request_id ? { id, pending: { request_id, at: pending.at, shared_with } } : { id };
}

const sharedWith = (slot: Slot, requestId: string): Slot => heldBy(slot, [...requestsOf(slot), requestId]);

async function stillTaken(table: Table, slots: Slot[]): Promise<Slot[]> {
  const taken = await mapLimit(
    slots,
    READS_AT_ONCE,
    async (slot) => isPending(slot) || takesSlot(await getSandbox(table, slot.id)),
  );
  return slots.filter((_, index) => taken[index]);
}

function overQuota(limit: number, inUse: number, wanted: number): TorporError {
  const message =
    `This account may run ${limit} sandboxes at once. It has ${inUse} and asked for ${wanted} more. ` +
    'Pause or destroy some, or ask the operator for a higher quota. One that waits for a lost host counts too.';
  return new TorporError('too_many_requests', message, { quota: 'concurrent_sandboxes', limit });
}

/** Takes a slot for every sandbox of the request, or throws having taken none. */
export async function takeSlots(
  table: Table,
  accountId: string,
  request: { id: string; sandboxIds: string[]; limit: number },
): Promise<void> {
  const { sandboxIds, limit } = request;
  const [active, first] = await Promise.all([listActive(table, accountId), getSlots(table, accountId)]);
  // These include what was started before the account had a quota.
  const indexed = active.filter(takesSlot).map(({ id }): Slot => ({ id }));
  for (let attempt = 0; attempt < ATTEMPTS_MAX; attempt++) {
    const item = attempt === 0 ? first : await getSlots(table, accountId);
    const known = new Map([...indexed, ...item.slots].map((slot) => [slot.id, slot]));
    if (sandboxIds.every((id) => isPending(known.get(id) ?? { id }))) {
      // Many calls that wake one sandbox share the slot that the first took. Once it is starting they need no write.
      const sandboxes = await mapLimit(sandboxIds, READS_AT_ONCE, (id) => getSandbox(table, id));
      const slots = item.slots.map((slot) => (sandboxIds.includes(slot.id) ? sharedWith(slot, request.id) : slot));
      if (sandboxes.every(takesSlot) || (await table.advance({ ...item, slots }))) return;
      continue;
    }
    let others = [...known.values()].filter(({ id }) => !sandboxIds.includes(id));
    if (others.length + sandboxIds.length > limit) others = await stillTaken(table, others);
    if (others.length + sandboxIds.length > limit) throw overQuota(limit, others.length, sandboxIds.length);
    const pending = { request_id: request.id, at: Date.now() };
    if (await table.advance({ ...item, slots: [...others, ...sandboxIds.map((id) => ({ id, pending }))] })) return;
  }
  throw new TorporError('unavailable', 'Too many sandboxes of this account are starting at once. Try again.');
}

/** From here on, the slots that a request took last only while their sandboxes run, or another request shares them. */
export async function settleSlots(table: Table, accountId: string, requestId: string): Promise<void> {
  const isOwn = (slot: Slot): boolean => requestsOf(slot).includes(requestId);
  const left = (slot: Slot): Slot =>
    heldBy(
      slot,
      requestsOf(slot).filter((id) => id !== requestId),
    );
  await table.change(await getSlots(table, accountId), (item) =>
    item.slots.some(isOwn)
      ? { ...item, slots: item.slots.map((slot) => (isOwn(slot) ? left(slot) : slot)) }
      : undefined,
  );
}
