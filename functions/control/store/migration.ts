import type { Generational, Key, Table } from '../../../shared/aws/table.ts';

/** How far the worker that rewrites old items has come. There is one such item in the table. */
export interface MigrationItem extends Generational {
  /** When the next turn may begin. */
  next_at: number;
  /** Where the pass that is under way goes on: an account, one of its lists, and the last item done in that list. */
  position?: { account_id: string; list: number; after?: string };
  /** Whether that pass has met an item in an old form. */
  found_old?: boolean;
  /** The last pass had to leave items for hosts that are not upgraded. The next begins as soon as they are. */
  awaits_hosts?: boolean;
  /** When a pass first ended without meeting one. */
  clean_at?: number;
  finished_at?: number;
}

export const MIGRATION_KEY: Key = { pk: 'MIGRATION', sk: 'SEALED_ENVS_AND_CONFINEMENT' };

export function getMigration(table: Table): Promise<MigrationItem | undefined> {
  return table.get<MigrationItem>(MIGRATION_KEY);
}
