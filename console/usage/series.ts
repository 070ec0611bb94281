// Usage rows, arranged for a stacked chart and its table.
import type { UsageRow } from '../../shared/wire/usage.ts';

/** Groups with a colour of their own. The rest share one. */
export const COLOURS = 5;

export interface Group {
  key: string | null;
  credits: number;
  running_ms: number;
  vcpu_seconds: number;
}

export interface Column {
  from: number;
  credits: number;
  /** Credits by colour. */
  parts: number[];
}

/** The most expensive first. */
export function groupsOf(rows: UsageRow[]): Group[] {
  const groups = new Map<string | null, Group>();
  for (const { group: key = null, credits, running_ms, vcpu_seconds } of rows) {
    const group = groups.get(key) ?? { key, credits: 0, running_ms: 0, vcpu_seconds: 0 };
    group.credits += credits;
    group.running_ms += running_ms;
    group.vcpu_seconds += vcpu_seconds;
    groups.set(key, group);
  }
  return [...groups.values()].sort((a, b) => b.credits - a.credits || b.running_ms - a.running_ms);
}

/** One column for each bucket from `from`, those in which nothing ran included. */
export function columnsOf(rows: UsageRow[], groups: Group[], from: number, count: number, bucketMs: number): Column[] {
  const colours = new Map(groups.map(({ key }, rank) => [key, Math.min(rank, COLOURS)]));
  const columns = Array.from({ length: count }, (_, index) => ({
    from: from + index * bucketMs,
    credits: 0,
    parts: new Array<number>(COLOURS + 1).fill(0),
  }));
  for (const row of rows) {
    const column = columns[Math.floor((Date.parse(row.from) - from) / bucketMs)];
    if (!column) continue;
    const colour = colours.get(row.group ?? null) ?? COLOURS;
    column.credits += row.credits;
    column.parts[colour] = (column.parts[colour] ?? 0) + row.credits;
  }
  return columns;
}

/** The smallest round figure that is at least `value`, and that halves to a round one. */
export function roundUp(value: number): number {
  if (value <= 0) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
