// The step cache. An entry owns its checkpoint and lives while a template holds it. DynamoDB removes a set with its last
// member, so the write that lets go of an entry for the last time is also the one after which nobody can take it.
import type { Key, Table } from '../../../shared/aws/table.ts';
import { TorporError } from '../../../shared/errors.ts';
import { deleteCheckpoint } from '../../../shared/store/checkpoints.ts';
import type { TemplateItem } from './templates.ts';

interface StepItem extends Key {
  checkpoint_id: string;
  holders?: Set<string>;
}

type Holder = Pick<TemplateItem, 'id' | 'account_id'>;

const OFFER_ATTEMPTS_MAX = 20;

function keyOf({ account_id }: Holder, step: string): Key {
  return { pk: `TEMPLATE_STEP#${account_id}#${step}`, sk: 'STEP' };
}

async function clearIfUnheld(table: Table, item: StepItem | undefined): Promise<void> {
  if (!item || item.holders) return;
  await deleteCheckpoint(table, item.checkpoint_id);
  await table.delete(item, { condition: '#checkpoint_id = :id', values: { ':id': item.checkpoint_id } });
}

/** Holds a cached step and gives its checkpoint's id, if there is one. */
export async function holdStep(table: Table, holder: Holder, step: string): Promise<string | undefined> {
  const expression = { condition: 'attribute_exists(#holders)', values: { ':holder': new Set([holder.id]) } };
  return (await table.update<StepItem>(keyOf(holder, step), 'ADD #holders :holder', expression))?.checkpoint_id;
}

/** Caches and holds a step. If another build was first, that one's checkpoint is the result and this one is deleted. */
export async function offerStep(table: Table, holder: Holder, step: string, checkpointId: string): Promise<string> {
  const item = { ...keyOf(holder, step), checkpoint_id: checkpointId, holders: new Set([holder.id]) };
  for (let attempt = 0; attempt < OFFER_ATTEMPTS_MAX; attempt++) {
    if (await table.put<StepItem>(item, { condition: 'attribute_not_exists(#pk)' })) return checkpointId;
    const cached = await holdStep(table, holder, step);
    if (cached) {
      if (cached !== checkpointId) await deleteCheckpoint(table, checkpointId);
      return cached;
    }
    await clearIfUnheld(table, await table.get<StepItem>(item));
  }
  throw new TorporError('unavailable', 'Too many builds are changing one cached step at once.');
}

/** Deletes a checkpoint that was taken for a step, unless the cache has come to own it. */
export async function dropUnlessCached(
  table: Table,
  holder: Holder,
  step: string,
  checkpointId: string,
): Promise<void> {
  const cached = await table.get<StepItem>(keyOf(holder, step));
  if (cached?.checkpoint_id !== checkpointId) await deleteCheckpoint(table, checkpointId);
}

export async function releaseStep(table: Table, holder: Holder, step: string): Promise<void> {
  const expression = { condition: 'attribute_exists(#pk)', values: { ':holder': new Set([holder.id]) } };
  await clearIfUnheld(table, await table.update<StepItem>(keyOf(holder, step), 'DELETE #holders :holder', expression));
}
