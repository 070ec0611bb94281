import { poll } from '../../../shared/async.ts';
import { isOutage } from '../../../shared/aws/outage.ts';
import { TorporError } from '../../../shared/errors.ts';
import { idPattern } from '../../../shared/ids.ts';
import { isStarting, isTransitional, type Status } from '../../../shared/lifecycle.ts';
import { HOLD_WAIT_MS, LIFECYCLE_WAIT_MS } from '../../../shared/limits.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { failureOf } from '../../../shared/store/sandbox-reason.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { scaled } from '../../../shared/timeouts.ts';
import type { Caller } from '../caller.ts';

const WATCH_EVERY_MS = scaled(10);
const SANDBOX_ID = idPattern('sb');

/** The caller's sandbox. Another account's is answered exactly like one that never was. */
export async function ownSandbox({ table, actor }: Caller, id: string): Promise<SandboxItem> {
  const item = SANDBOX_ID.test(id) ? await getSandbox(table, id) : undefined;
  if (item?.account_id !== actor.account_id || (item.builds && actor.kind !== 'builder'))
    throw new TorporError('not_found', 'There is no such sandbox.');
  return item;
}

/** Reads the item until `settled` holds or the time is up, and gives it as it last was. */
export async function watch(
  caller: Caller,
  seen: SandboxItem,
  settled: (item: SandboxItem) => boolean,
  timeoutMs: number = LIFECYCLE_WAIT_MS,
): Promise<SandboxItem> {
  let item = seen;
  if (settled(item)) return item;
  await poll(
    async () => {
      // The order is stored, so an outage ends in the state last seen and not in an error.
      item = await ownSandbox(caller, item.id).catch((error: unknown) => {
        if (!isOutage(error)) throw error;
        return item;
      });
      return settled(item) || undefined;
    },
    { timeoutMs, intervalMs: WATCH_EVERY_MS, signal: caller.signal },
  );
  return item;
}

/** Holds a call until a starting sandbox has started, or has failed to. */
export async function started(
  caller: Caller,
  seen: SandboxItem,
  timeoutMs: number = HOLD_WAIT_MS,
): Promise<SandboxItem> {
  const item = await watch(caller, seen, ({ status }) => !isStarting(status), timeoutMs);
  if (isStarting(item.status)) throw new TorporError('unavailable', `The sandbox is still ${item.status}. Try again.`);
  return item;
}

/** Whether the sandbox has left `status` and given back its room, so that the caller's next create finds it. */
export function hasLeft(status: SandboxItem['status']): (item: SandboxItem) => boolean {
  return (item) => item.status !== status && !item.follow_ups.some(({ kind }) => kind === 'release_room');
}

/** Waits out whatever another call has ordered since, so that a 202 always means that the time ran out. */
export function settled(caller: Caller, item: SandboxItem, deadline: number): Promise<SandboxItem> {
  return watch(caller, item, ({ status }) => !isTransitional(status), deadline - Date.now());
}

const NEXT_STEP: Partial<Record<Status, string>> = {
  paused: 'Resume it first, or set auto_resume.',
  pausing: 'Resume it first, or set auto_resume.',
};

export function wrongState(item: SandboxItem, action: string): TorporError {
  const state = item.status === 'error' ? 'in error' : item.status;
  const sentences = [`Cannot ${action}: the sandbox is ${state}.`, failureOf(item), NEXT_STEP[item.status]];
  return new TorporError('wrong_state', sentences.filter(Boolean).join(' '), { status: item.status });
}
