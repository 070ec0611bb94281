// Lifecycle events that are not yet published. A transition's item in the audit trail is also its outbox entry, by a key
// in `by_due`, so whoever changes a sandbox writes nothing more and reads nothing of its account.
import { shardOf } from '../aws/shards.ts';
import type { Key, Table } from '../aws/table.ts';
import type { FollowUp, SandboxItem } from './sandbox-item.ts';

export const OUTBOX_DUE = 'OUTBOX';
/** Holds the entries whose trail was deleted before they were sent. */
const KEPT_PREFIX = 'OUTBOX#';

interface Unsent {
  unsent: { sandbox_id: string; account_id: string; name: string };
  due_pk: string;
  due_at: number;
}

export interface OutboxEntry extends Key, Unsent {
  event: Omit<Extract<FollowUp, { kind: 'audit' }>, 'kind'>;
}

/** The fields that put a transition in the outbox. A template's builder is nobody's sandbox, and has none. */
export function unsentFields({ id, account_id, name, builds }: SandboxItem, at: number): Unsent | undefined {
  return builds
    ? undefined
    : { unsent: { sandbox_id: id, account_id, name }, due_pk: shardOf(OUTBOX_DUE, id), due_at: at };
}

export function isUnsent(item: Key | undefined): item is OutboxEntry {
  return item !== undefined && 'unsent' in item;
}

/** Copies an entry out of a trail that is about to lose it. */
export async function keepUnsent(table: Table, entry: OutboxEntry): Promise<void> {
  await table.put({ ...entry, pk: `${KEPT_PREFIX}${entry.unsent.sandbox_id}` });
}

export async function markSent(table: Table, entry: OutboxEntry): Promise<void> {
  if (entry.pk.startsWith(KEPT_PREFIX)) await table.delete(entry);
  else await table.update(entry, 'REMOVE #unsent, #due_pk, #due_at', { condition: 'attribute_exists(#unsent)' });
}

export async function postpone(table: Table, entry: OutboxEntry, until: number): Promise<void> {
  await table.update(entry, 'SET #due_at = :until', {
    condition: 'attribute_exists(#unsent)',
    values: { ':until': until },
  });
}
