// Settles an account's sandboxes into its counts, a batch at a time:
//
//   1. One write to the counts takes the batch in and names it. This is the only write that decides anything.
//   2. Each sandbox is marked with what was counted, and under which generation of the counts.
//   3. The counts say that all are marked. Once the index has had time to show that, the next batch may begin.
//
// Steps 2 and 3 can be repeated by anyone at any time, so a worker may die between any two writes or run twice at once.
import { mapLimit, sleep } from '../../../shared/async.ts';
import { shardOf } from '../../../shared/aws/shards.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { isTransitional } from '../../../shared/lifecycle.ts';
import { isCounted, type StandingEntry, standingOf } from '../../../shared/store/counts.ts';
import { withIndexKeys } from '../../../shared/store/sandbox-edit.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { type Counts, getCounts, recount, unsettledOf } from '../../control/store/totals.ts';

/** The partitions of `by_due` that name counts with a batch. */
export const COUNTS_DUE = 'COUNTS';
/** An index further behind than this can put totals off by the sandboxes of a batch, until it has caught up. */
export const INDEX_LAG_MS = 2 * SECOND_MS;
const BATCH_MAX = 500;
const AT_ONCE = 16;

export function canSettle(entry: StandingEntry): boolean {
  return !entry.owner && !isTransitional(entry.status) && !isCounted(entry);
}

async function mark(table: Table, counts: Counts, seen: Map<string, SandboxItem>, now: () => number): Promise<void> {
  const { generation } = counts;
  await mapLimit(counts.batch, AT_ONCE, async ([id, standing]) => {
    const item = seen.get(id) ?? (await getSandbox(table, id));
    if (!item) return;
    await table.change(item, (newest) =>
      (newest.counted?.generation ?? 0) < generation
        ? withIndexKeys({ ...newest, counted: { ...standing, generation } })
        : undefined,
    );
  });
  await table.update(counts, 'SET #marked_at = :now', {
    condition: '#generation = :generation',
    values: { ':now': now(), ':generation': generation },
  });
}

async function nextBatch(table: Table, accountId: string): Promise<SandboxItem[]> {
  const ids: string[] = [];
  for await (const entry of table.query<StandingEntry>({ ...unsettledOf(accountId), pageSize: BATCH_MAX })) {
    if (canSettle(entry) && ids.push(entry.id) >= BATCH_MAX) break;
  }
  const items = await mapLimit(ids, AT_ONCE, (id) => getSandbox(table, id));
  return items.flatMap((item) => (item && canSettle(item) ? item : []));
}

/** Takes one step. Gives `true` if another should follow at once. */
export async function settleBatch(table: Table, accountId: string, now: () => number = Date.now): Promise<boolean> {
  const counts = await getCounts(table, accountId);
  if (counts.batch.length > 0) {
    if (counts.marked_at === undefined) {
      await mark(table, counts, new Map(), now);
      return true;
    }
    await sleep(Math.min(INDEX_LAG_MS, Math.max(0, counts.marked_at + INDEX_LAG_MS - now())));
  }
  // These are read after the counts. If those have not moved, each `counted` is what they hold of its sandbox.
  const items = await nextBatch(table, accountId);
  if (items.length + counts.batch.length === 0) return false;
  for (const item of items) recount(counts, item.counted, standingOf(item));
  const stored = await table.advance({
    ...counts,
    batch: items.map((item): Counts['batch'][number] => [item.id, standingOf(item)]),
    marked_at: undefined,
    due_pk: items.length > 0 ? shardOf(COUNTS_DUE, accountId) : undefined,
    due_at: 0,
  });
  if (!stored || items.length === 0) return false;
  await mark(table, stored, new Map(items.map((item) => [item.id, item])), now);
  return items.length === BATCH_MAX;
}
