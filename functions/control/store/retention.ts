// A sandbox that has ended is deleted in two stages. The meter deletes its audit trail and leaves a mark. The bookkeeper
// then deletes its item, and leaves a summary for usage reports and metrics.
import { shardOf } from '../../../shared/aws/shards.ts';
import type { Key, Table } from '../../../shared/aws/table.ts';
import { standingKeys } from '../../../shared/store/counts.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { DAY_MS } from '../../../shared/units.ts';
import { accountPartition } from './accounts.ts';

/**
 * An ended sandbox's item is kept at least this long. That is far longer than an `Idempotency-Key` is, so a retried
 * create always finds what it made, and never makes a second sandbox with the same id.
 */
export const ENDED_KEPT_MS = 30 * DAY_MS;

export const RETENTION_PREFIX = 'RETENTION#';
/** The partitions of `by_due` that name ended sandboxes, by when their items may go. */
export const RETENTION_DUE = 'RETENTION';

/** What is kept for good of a sandbox whose item is deleted. It holds nothing that a user wrote. */
export type SandboxSummary = Pick<SandboxItem, 'id' | 'account_id' | 'created_at' | 'destroyed_at' | 'traffic'>;

export const retentionKey = (accountId: string, id: string): Key => ({ pk: `${RETENTION_PREFIX}${accountId}`, sk: id });
const summaryKey = (accountId: string, id: string): Key => ({ pk: `${accountPartition(accountId)}#ENDED`, sk: id });

/** Has the bookkeeper look at an ended sandbox at `at`, or when its retention is over if that is later. */
export async function scheduleDeletion(table: Table, item: SandboxItem, at: number = 0): Promise<void> {
  const { id, account_id, destroyed_at } = item;
  if (destroyed_at === undefined) return;
  const due = { due_pk: shardOf(RETENTION_DUE, id), due_at: Math.max(at, destroyed_at + ENDED_KEPT_MS) };
  await table.put({ ...retentionKey(account_id, id), ...due });
}

/** The summary takes the item's place in `by_standing`, where metrics look for sandboxes that have ended. */
export async function putSummary(table: Table, item: SandboxItem): Promise<void> {
  const { id, account_id, created_at, destroyed_at, traffic } = item;
  const summary: SandboxSummary = { id, account_id, created_at, destroyed_at, traffic };
  await table.put({ ...summaryKey(account_id, id), ...summary, ...standingKeys(item) });
}

/** It is written before the item is deleted, so read it after finding no item. */
export function getSummary(table: Table, accountId: string, id: string): Promise<SandboxSummary | undefined> {
  return table.get<SandboxSummary>(summaryKey(accountId, id));
}
