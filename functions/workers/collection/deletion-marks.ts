// Garbage is marked for deletion when it is first seen. It is deleted only if it is still garbage after the grace period.
import type { Key, Table } from '../../../shared/aws/table.ts';
import { newId } from '../../../shared/ids.ts';
import { lineagePrefix } from '../../../shared/snapshots/keys.ts';
import { collectionKey } from '../../../shared/snapshots/pins.ts';
import type { LineageObject } from './objects.ts';

const BATCH_PREFIX = 'CONDEMNED#';
/** Names are at most 138 bytes, and an item 400 KB. */
const NAMES_PER_BATCH_MAX = 2000;

interface Batch extends Key {
  at: number;
  /** Keys, without the lineage's prefix. */
  names: string[];
}

/** What a mark's garbage means for the lineage's list of objects that are marked for deletion. */
export interface DeletionPlan {
  /** Marked at least a grace period before the mark began. */
  due: LineageObject[];
  waiting: LineageObject[];
  /** When the oldest of the waiting was marked for deletion. */
  markedAt?: number;
  /** Batches to write. One without names is to be deleted. */
  changes: Batch[];
}

/** Only reads. An object that is no longer garbage is taken off the list, and starts a whole grace period if it is again. */
export async function markForDeletion(
  table: Table,
  lineage: string,
  garbage: LineageObject[],
  dueBefore: number,
): Promise<DeletionPlan> {
  const { pk } = collectionKey(lineage);
  const unseen = new Map(garbage.map((object) => [object.key.slice(lineagePrefix(lineage).length), object]));
  const plan: DeletionPlan = { due: [], waiting: [], changes: [] };
  const take = ({ names, at }: Batch, into: 'due' | 'waiting'): void => {
    for (const name of names) {
      plan[into].push(unseen.get(name) as LineageObject);
      unseen.delete(name);
      if (into === 'waiting') plan.markedAt = Math.min(at, plan.markedAt ?? at);
    }
  };

  for await (const stored of table.query<Batch>({ partition: pk, prefix: BATCH_PREFIX })) {
    const batch = { ...stored, names: stored.names.filter((name) => unseen.has(name)) };
    const isDue = batch.at <= dueBefore;
    take(batch, isDue ? 'due' : 'waiting');
    if (isDue) plan.changes.push({ ...batch, names: [] });
    else if (batch.names.length < stored.names.length) plan.changes.push(batch);
  }
  const fresh = [...unseen.keys()];
  for (let start = 0; start < fresh.length; start += NAMES_PER_BATCH_MAX) {
    const names = fresh.slice(start, start + NAMES_PER_BATCH_MAX);
    const batch = { pk, sk: BATCH_PREFIX + newId(), at: Date.now(), names };
    take(batch, 'waiting');
    plan.changes.push(batch);
  }
  return plan;
}

export async function recordMarks(table: Table, { changes }: DeletionPlan): Promise<void> {
  for (const batch of changes) await (batch.names.length > 0 ? table.put(batch) : table.delete(batch));
}
