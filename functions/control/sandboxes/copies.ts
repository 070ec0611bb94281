// Whoever copies a sandbox has all that was in it, so every copy is entered in the source's audit trail.
import { type Copy, recordCopies, withdrawCopy } from '../../../shared/store/audit.ts';
import type { CheckpointItem } from '../../../shared/store/checkpoints.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import type { Undo } from '../../../shared/undo.ts';
import type { Caller } from '../caller.ts';

export function madeBy({ actor, requestId }: Caller): Pick<Copy, 'at' | 'actor' | 'request_id'> {
  return { at: Date.now(), actor: actor.id, request_id: requestId };
}

/** For sandboxes that are about to be stored. A source whose item has been deleted has no trail. */
export async function recordForks(
  caller: Caller,
  undo: Undo,
  sourceId: string,
  ids: string[],
  how: { cause: string; snapshot_id?: string },
): Promise<void> {
  const { table } = caller;
  const source = await getSandbox(table, sourceId);
  if (!source) return;
  // One that was stored may have run, and keeps its entry.
  for (const id of ids) undo.add(async () => (await getSandbox(table, id)) ?? withdrawCopy(table, sourceId, id));
  const fork = { ...madeBy(caller), ...how, type: 'fork' } as const;
  await recordCopies(
    table,
    source,
    ids.map((copy_id) => ({ ...fork, copy_id })),
  );
}

/** A rollback to another sandbox's checkpoint copies that sandbox. `undoId` is the rollback's own checkpoint. */
export async function recordRollback(
  caller: Caller,
  undo: Undo,
  target: CheckpointItem,
  { sandboxId, undoId }: { sandboxId: string; undoId: string },
): Promise<void> {
  const { table, requestId } = caller;
  const source = target.sandbox_id === sandboxId ? undefined : await getSandbox(table, target.sandbox_id);
  if (!source) return;
  undo.add(async () => {
    // An order whose write threw may have landed.
    if ((await getSandbox(table, sandboxId))?.request_id !== requestId) await withdrawCopy(table, source.id, undoId);
  });
  const copy: Copy = { ...madeBy(caller), type: 'fork', cause: 'rollback', copy_id: sandboxId, snapshot_id: target.id };
  await recordCopies(table, source, [copy], undoId);
}
