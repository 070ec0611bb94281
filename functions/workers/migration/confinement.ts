import type { Table } from '../../../shared/aws/table.ts';
import { type CheckpointItem, checkpointsOf, confinementFrom } from '../../../shared/store/checkpoints.ts';
import { getMigration } from '../../../shared/store/migration.ts';

/** Stores a checkpoint's confinement on it, if it has none. Gives whether it had to. */
export async function storeConfinement(table: Table, checkpoint: CheckpointItem): Promise<boolean> {
  if (checkpoint.confinement) return false;
  await table.update(checkpoint, 'SET #confinement = :confinement ADD #generation :one', {
    condition: 'attribute_exists(#pk) AND attribute_not_exists(#confinement)',
    values: { ':confinement': await confinementFrom(table, checkpoint), ':one': 1 },
  });
  return true;
}

/** Call this before deleting items of the account's sandboxes, which its checkpoints may still depend on. */
export async function saveConfinements(table: Table, accountId: string): Promise<void> {
  if ((await getMigration(table))?.finished_at !== undefined) return;
  for await (const checkpoint of checkpointsOf(table, accountId)) await storeConfinement(table, checkpoint);
}
