import { randomInt } from 'node:crypto';
import { allShards } from '../../shared/aws/shards.ts';
import type { Key, Table } from '../../shared/aws/table.ts';

export interface DueKey extends Key {
  due_at: number;
}

/**
 * All that one shard of `by_due` has that is due by `until`, oldest first. The index only suggests. There is no limit,
 * since items that stay due would fill it and hide the others. Reading a key costs far less than attending to it.
 */
export function dueInShard(table: Table, partition: string, until: number): Promise<DueKey[]> {
  return table.collect<DueKey>({ index: 'by_due', partition, range: '#due_at <= :until', values: { ':until': until } });
}

export function oldestFirst(keys: DueKey[]): DueKey[] {
  return keys.toSorted((a, b) => a.due_at - b.due_at);
}

/** The same for all shards together. */
export async function dueKeys(table: Table, due: string, until: number): Promise<DueKey[]> {
  return oldestFirst((await Promise.all(allShards(due).map((shard) => dueInShard(table, shard, until)))).flat());
}

/** When the first item of any of these partitions is due, or `Infinity` if they are empty. */
export async function earliestDue(table: Table, ...dues: string[]): Promise<number> {
  const firstOf = (partition: string): Promise<DueKey[]> => table.collect<DueKey>({ index: 'by_due', partition }, 1);
  const firsts = await Promise.all(dues.flatMap(allShards).map(firstOf));
  return Math.min(...firsts.flat().map(({ due_at }) => due_at));
}

/**
 * Orders work, given oldest first, for a worker that may not get through all of it. It takes the oldest, the newest and
 * a random one by turns. So a backlog shrinks from its old end, new work does not wait behind items that are stuck, and
 * whatever lies between has a chance in every pass.
 */
export function inFairOrder<T>(items: readonly T[]): T[] {
  const random = items.map((_, index) => index);
  const order = new Set<number>();
  for (let turn = 0; order.size < items.length; turn++) {
    const drawn = randomInt(turn, items.length);
    order
      .add(turn)
      .add(items.length - 1 - turn)
      .add(random[drawn] as number);
    random[drawn] = random[turn] as number;
  }
  return [...order].map((index) => items[index] as T);
}
