// An account's totals, without transactions and without reading all its sandboxes.
//
// The account's counts describe each sandbox as of its `counted`. One that is on a host, or has changed since, is
// *unsettled* and shows in a sparse index. So the totals are the counts, corrected by the unsettled. No request writes
// counts: the bookkeeper settles sandboxes in numbered batches, and never touches one that a host owns.

import { allShards, shardOf } from '../../../shared/aws/shards.ts';
import type { Generational, Query, Table } from '../../../shared/aws/table.ts';
import { STATUSES, type Status } from '../../../shared/lifecycle.ts';
import { type StandingEntry, standingOf, timeKey, UNSETTLED } from '../../../shared/store/counts.ts';
import type { Standing } from '../../../shared/store/sandbox-item.ts';

export interface Totals extends Omit<Standing, 'status'> {
  statuses: Record<Status, number>;
}

export interface Counts extends Generational, Totals {
  /** What the newest batch counted, by sandbox id, until the index can be trusted to show it. */
  batch: [id: string, standing: Standing][];
  /** When every sandbox of the batch was found to know that it is counted. */
  marked_at?: number;
  /** Ended sandboxes that have been taken out of the counts, until their items are deleted. */
  deleting?: string[];
}

export const COUNTS_PREFIX = 'COUNTS#';

export function unsettledOf(accountId: string): Query {
  return { index: 'by_standing', partition: shardOf(UNSETTLED, accountId), prefix: `${accountId}#` };
}

export function allUnsettled(): Query[] {
  return allShards(UNSETTLED).map((partition) => ({ index: 'by_standing', partition }));
}

/** The settled sandboxes that ended at `from` or later. For those that are deleted it gives their summaries. */
export function endedSince(table: Table, accountId: string, from: number): AsyncGenerator<StandingEntry> {
  const range = { range: '#standing_sk >= :from', values: { ':from': timeKey(from) } };
  return table.query({ index: 'by_standing', partition: `ENDED#${accountId}`, ...range });
}

export async function getCounts(table: Table, accountId: string): Promise<Counts> {
  const key = { pk: `${COUNTS_PREFIX}${accountId}`, sk: 'COUNTS' };
  const stored = await table.get<Counts>(key);
  const statuses = { ...Object.fromEntries(STATUSES.map((status) => [status, 0])), ...stored?.statuses };
  return { ...key, generation: 0, egress_bytes: 0, ingress_bytes: 0, batch: [], ...stored, statuses } as Counts;
}

/** Takes what a sandbox added before out of `totals`, and puts in what it adds now. */
export function recount(totals: Totals, before: Standing | undefined, now: Standing): void {
  if (before) totals.statuses[before.status]--;
  totals.statuses[now.status]++;
  totals.egress_bytes += now.egress_bytes - (before?.egress_bytes ?? 0);
  totals.ingress_bytes += now.ingress_bytes - (before?.ingress_bytes ?? 0);
}

/** Costs two reads and an entry for each unsettled sandbox. Like any list, it is as fresh as the index. */
export async function totalsOf(table: Table, accountId: string): Promise<Totals & { unsettled: StandingEntry[] }> {
  // In this order, a sandbox that is settled in between is in both, and the batch says so. The other way it is in neither.
  const unsettled = await table.collect<StandingEntry>(unsettledOf(accountId));
  const { statuses, egress_bytes, ingress_bytes, batch } = await getCounts(table, accountId);
  const totals = { statuses, egress_bytes, ingress_bytes, unsettled };
  const inBatch = new Map(batch);
  for (const entry of unsettled) recount(totals, inBatch.get(entry.id) ?? entry.counted, standingOf(entry));
  return totals;
}

export function totalOf({ statuses }: Totals, accept: (status: Status) => boolean = () => true): number {
  return STATUSES.filter(accept).reduce((sum, status) => sum + statuses[status], 0);
}
