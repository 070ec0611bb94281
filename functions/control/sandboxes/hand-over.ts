// A request that waits for an order's outcome tells the host twice, side by side. The call is quick, and its answer
// has the outcome. The message gets there whatever happens to the call, and then the outcome is read from the table.
import { text } from 'node:stream/consumers';
import { orTimeout } from '../../../shared/async.ts';
import { isTransitional } from '../../../shared/lifecycle.ts';
import { LIFECYCLE_WAIT_MS } from '../../../shared/limits.ts';
import { fromText, type Order, type Outcome } from '../../../shared/protocols/host/orders.ts';
import type { CheckpointItem } from '../../../shared/store/checkpoints.ts';
import type { SandboxEdit } from '../../../shared/store/sandbox-edit.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { notifyHost, orderSandbox } from '../../../shared/store/sandboxes.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import type { Caller } from '../caller.ts';
import { isOwned, sendOrder } from '../guest/host-call.ts';

/** A host that has not taken the call by then may be hung, and the request goes by the table. */
const TAKEN_WITHIN_MS = scaled(SECOND_MS);

/** For an order that asks for a checkpoint. */
interface Purpose extends Pick<Order, 'wantsStaged'> {
  checkpoint?: CheckpointItem;
}

/** By the item or checkpoint that an order was handed over for. */
const answers = new WeakMap<object, Promise<Outcome | undefined>>();

/** Tells the owner of an order that has just been stored. It returns once the host has it, or the queue has been tried. */
export async function handOver(
  caller: Caller,
  item: SandboxItem,
  { checkpoint, wantsStaged }: Purpose = {},
): Promise<void> {
  const hostEndsIt = checkpoint !== undefined || (isTransitional(item.status) && item.status !== 'forking');
  if (!hostEndsIt || !isOwned(item) || caller.signal.aborted) return notifyHost(caller.queues, item);
  const queued = notifyHost(caller.queues, item, item.generation);

  const ended = new AbortController();
  const end = (): void => ended.abort();
  caller.signal.addEventListener('abort', end);
  // However the call fails, the message makes up for it.
  const sending = sendOrder({ ...caller, signal: ended.signal }, { item, checkpointId: checkpoint?.id, wantsStaged });
  const taken = orTimeout(sending, TAKEN_WITHIN_MS).catch(() => undefined);
  const answer = async (): Promise<Outcome | undefined> => {
    const response = await taken;
    const body = response && (await orTimeout(text(response), LIFECYCLE_WAIT_MS));
    // A call that has its whole answer keeps its connection for the next.
    if (body === undefined) return void end();
    return fromText<Outcome | null>(body) ?? undefined;
  };
  const answering = answer().catch(() => undefined);
  answers.set(checkpoint ?? item, answering);
  void answering.then(() => caller.signal.removeEventListener('abort', end));
  await Promise.race([queued, taken.then((response) => (response ? undefined : queued))]);
}

/** The outcome of the order that gave `subject`, if its host reports one in time. */
export async function hostsAnswer(
  subject: SandboxItem | CheckpointItem,
  timeoutMs: number,
): Promise<Outcome | undefined> {
  const answer = answers.get(subject);
  return answer && orTimeout(answer, timeoutMs);
}

/** `orderSandbox`, for a request that will wait for the outcome. */
export function giveOrder(
  caller: Caller,
  seen: SandboxItem,
  decide: (item: SandboxItem) => SandboxEdit | undefined,
  purpose?: Purpose,
): ReturnType<typeof orderSandbox> {
  return orderSandbox(caller, seen, decide, (item) => handOver(caller, item, purpose));
}
