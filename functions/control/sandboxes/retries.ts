// What a retried create, fork, checkpoint or rollback makes of an earlier attempt's work.
import { mapLimit } from '../../../shared/async.ts';
import { isEndingOrEnded } from '../../../shared/lifecycle.ts';
import { ABANDONED_AFTER_MS } from '../../../shared/limits.ts';
import { type CheckpointItem, deleteCheckpoint, getCheckpoint } from '../../../shared/store/checkpoints.ts';
import { addressKey, claimant } from '../../../shared/store/claims.ts';
import { isAskedFor, type SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { flushFollowUps, getSandbox, notifyHost } from '../../../shared/store/sandboxes.ts';
import type { Caller } from '../caller.ts';
import { madeEarlier, seededAt, stableId, startOver } from '../idempotency/attempt.ts';
import { CUT_SHORT, WRITES_AT_ONCE } from './checkpoint-pins.ts';
import { beginDestroy } from './destroy.ts';

/** A request that fails destroys what it stored, with a cause that begins like this. */
export const UNDONE = 'failed ';

export function newSandboxIds(caller: Caller, count: number): string[] {
  return Array.from({ length: count }, (_, index) => stableId(caller, 'sb', index));
}

/** The address goes before the name and the room, so this also sees an undo that could not destroy the sandbox. */
async function isUndone({ table }: Caller, item: SandboxItem): Promise<boolean> {
  if (!isEndingOrEnded(item.status) && (await claimant(table, addressKey(item.ip))) === item.id) return false;
  const { status, ordered } = (await getSandbox(table, item.id)) ?? item;
  return !isEndingOrEnded(status) || status === 'failed' || ordered.cause.startsWith(UNDONE);
}

/** The batch, if an earlier attempt made all of it. Part of one is destroyed, and `newSandboxIds` then gives others. */
export function findPreviousAttempt(caller: Caller, count: number): Promise<SandboxItem[] | undefined> {
  return madeEarlier(caller, async () => {
    const found = await mapLimit(newSandboxIds(caller, count), WRITES_AT_ONCE, (id) => getSandbox(caller.table, id));
    const items = found.flatMap((item) => item ?? []);
    const undone = await mapLimit(items, WRITES_AT_ONCE, (item) => isUndone(caller, item));
    if (items.length === count && !undone.includes(true)) {
      await mapLimit(items, WRITES_AT_ONCE, (item) => notifyHost(caller.queues, item));
      return items;
    }
    const ordered = { actor: caller.actor.id, cause: `${UNDONE}attempt` };
    await mapLimit(items, WRITES_AT_ONCE, (item) => beginDestroy(caller, item, () => ({ ordered })));
    // Keeping young ids keeps the name that they claimed. Old ones would be out of place in lists.
    if (items.length > 0 || Date.now() - seededAt(caller) > ABANDONED_AFTER_MS) await startOver(caller);
    return undefined;
  });
}

/** The checkpoint that an earlier attempt asked its sandbox for. One that was only stored is removed. */
export function findPreviousCheckpoint(caller: Caller, id: string): Promise<CheckpointItem | undefined> {
  const { table } = caller;
  return madeEarlier(caller, async () => {
    const seen = await getCheckpoint(table, id);
    if (!seen) return undefined;
    const source = await getSandbox(table, seen.sandbox_id);
    if (source && isAskedFor(source, id)) {
      await notifyHost(caller.queues, await flushFollowUps(table, source));
      return seen;
    }
    // Read after its sandbox, which names it until it has its outcome.
    const checkpoint = await getCheckpoint(table, id);
    if (checkpoint?.status !== 'creating' && checkpoint?.reason !== CUT_SHORT) return checkpoint;
    await deleteCheckpoint(table, id);
    return undefined;
  });
}
