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
import { earlyRead } from '../early-read.ts';
import { hostsAnswer } from './hand-over.ts';

const WATCH_EVERY_MS = scaled(10);
const SANDBOX_ID = idPattern('sb');

const sandboxRead = /* @__PURE__ */ earlyRead(async (table, id: string) =>
  SANDBOX_ID.test(id) ? getSandbox(table, id) : undefined,
);

/** Begins the read of the request's next `ownSandbox`. */
export function readSandboxEarly({ table }: Caller, id: string): void {
  sandboxRead.begin(table, id);
}

/** The caller's sandbox. Another account's is answered exactly like one that never was. */
export async function ownSandbox({ table, actor }: Caller, id: string): Promise<SandboxItem> {
  const item = await sandboxRead.take(table, id);
  if (item?.account_id !== actor.account_id || (item.builds && actor.kind !== 'builder'))
    throw new TorporError('not_found', 'There is no such sandbox.');
  return item;
}

/** Waits until `settled` holds or the time is up, and gives the item as it last was. It is read only if its host does not say. */
export async function watch(
  caller: Caller,
  seen: SandboxItem,
  settled: (item: SandboxItem) => boolean,
  timeoutMs: number = LIFECYCLE_WAIT_MS,
): Promise<SandboxItem> {
  if (settled(seen)) return seen;
  const deadline = Date.now() + timeoutMs;
  let item = (await hostsAnswer(seen, timeoutMs))?.item ?? seen;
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
    { timeoutMs: deadline - Date.now(), intervalMs: WATCH_EVERY_MS, signal: caller.signal },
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
