import { encodeTime } from 'ulid';
import type { Table } from '../../../shared/aws/table.ts';
import { invalid } from '../../../shared/errors.ts';
import { NO_TRAFFIC } from '../../../shared/store/connectivity.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { sandboxesOf } from '../../../shared/store/sandboxes.ts';
import { timestamp } from '../../../shared/time.ts';
import { DAY_MS, HOUR_MS, SECOND_MS } from '../../../shared/units.ts';
import type { AccountMetrics, AccountSeries, Bucket, WindowQuery } from '../../../shared/wire/usage.ts';
import type { Window } from '../store/day-pages.ts';
import { endedSince, type Totals, totalsOf } from '../store/totals.ts';
import { accountSpans } from './spans.ts';
import { bucketStart, cut, windowOf } from './windows.ts';

const WINDOW_MAX_DAYS = 30;
/** A sandbox is stored well within this time of the one in its id. */
const ID_TO_CREATION_MAX_MS = HOUR_MS;

const LIFETIME_FIELDS = ['id', 'builds', 'created_at', 'destroyed_at', 'traffic'] as const;
type Lifetime = Pick<SandboxItem, (typeof LIFETIME_FIELDS)[number]>;

function metricsWindow(query: WindowQuery, now: number, defaultDays: number): Window {
  const window = windowOf(query, now, (to) => to - defaultDays * DAY_MS);
  // A caller that counts 30 days back from its own clock is a moment over by the time the request arrives.
  if (Math.floor((window.to - window.from) / DAY_MS) > WINDOW_MAX_DAYS) {
    throw invalid('from', `must be at most ${WINDOW_MAX_DAYS} days before to; /v1/usage takes any window`);
  }
  return window;
}

/** The sandboxes that are unsettled, or began or ended at `from` or later, and some others. */
async function lifetimesSince(
  table: Table,
  accountId: string,
  from: number,
): Promise<{ totals: Totals; lifetimes: Lifetime[] }> {
  const totals = await totalsOf(table, accountId);
  const lifetimes = new Map<string, Lifetime>(totals.unsettled.map((lifetime) => [lifetime.id, lifetime]));
  const values = { ':id': `sb-${encodeTime(Math.max(0, from - ID_TO_CREATION_MAX_MS)).toLowerCase()}` };
  const created = sandboxesOf<Lifetime>(table, accountId, {
    only: [...LIFETIME_FIELDS],
    range: '#parent_sk >= :id',
    values,
  });
  for (const source of [endedSince(table, accountId, from), created] as AsyncIterable<Lifetime>[]) {
    for await (const lifetime of source)
      if (!lifetime.builds && !lifetimes.has(lifetime.id)) lifetimes.set(lifetime.id, lifetime);
  }
  return { totals, lifetimes: [...lifetimes.values()] };
}

function isIn({ from, to }: Window, at: number | undefined): at is number {
  return at !== undefined && at >= from && at < to;
}

function spread(lifetimesMs: number[]): AccountMetrics['window']['lifetime_seconds'] {
  const sorted = lifetimesMs.toSorted((a, b) => a - b);
  const rank = (share: number): number => (sorted[Math.max(0, Math.ceil(share * sorted.length) - 1)] ?? 0) / SECOND_MS;
  const average = Math.round(sorted.reduce((sum, ms) => sum + ms, 0) / Math.max(1, sorted.length)) / SECOND_MS;
  return { min: rank(0), p50: rank(0.5), p95: rank(0.95), average };
}

export async function accountMetrics(
  table: Table,
  accountId: string,
  query: WindowQuery,
  now: number = Date.now(),
): Promise<AccountMetrics> {
  const window = metricsWindow(query, now, 1);
  const { totals, lifetimes } = await lifetimesSince(table, accountId, window.from);
  const lifetimesMs: number[] = [];
  const bandwidth_bytes = { egress: totals.egress_bytes, ingress: totals.ingress_bytes };
  let spawned = 0;
  for (const { created_at, destroyed_at, traffic = NO_TRAFFIC } of lifetimes) {
    // A sandbox keeps one count for its whole life, which cannot be cut to the window. Living ones are in the totals.
    const lived = created_at < window.to && (destroyed_at ?? window.to) >= window.from;
    const sign = Number(lived) - Number(destroyed_at === undefined);
    bandwidth_bytes.egress += sign * traffic.used_bytes;
    bandwidth_bytes.ingress += sign * traffic.ingress_bytes;
    if (isIn(window, created_at)) spawned++;
    if (isIn(window, destroyed_at)) lifetimesMs.push(destroyed_at - created_at);
  }

  const total = { cpuPctMs: 0, memMibMs: 0, diskMibMs: 0 };
  const shapes = new Map<string, { sandboxes: Set<string>; cpuPctMs: number }>();
  for await (const spans of accountSpans(table, accountId, window, now)) {
    for (const { entry, from, to } of spans) {
      const ofShape = shapes.get(entry.shape) ?? { sandboxes: new Set(), cpuPctMs: 0 };
      shapes.set(entry.shape, ofShape);
      if (!entry.builder) ofShape.sandboxes.add(entry.sandbox_id);
      ofShape.cpuPctMs += (to - from) * entry.cpu_pct;
      total.cpuPctMs += (to - from) * entry.cpu_pct;
      total.memMibMs += (to - from) * entry.mem_mib;
      total.diskMibMs += (to - from) * entry.disk_mib;
    }
  }
  const vcpuSeconds = ({ cpuPctMs }: { cpuPctMs: number }): number => cpuPctMs / (100 * SECOND_MS);
  return {
    current: totals.statuses,
    window: {
      from: timestamp(window.from),
      to: timestamp(window.to),
      spawned,
      destroyed: lifetimesMs.length,
      lifetime_seconds: spread(lifetimesMs),
      compute: {
        vcpu_seconds: vcpuSeconds(total),
        mem_mib_seconds: total.memMibMs / SECOND_MS,
        disk_mib_seconds: total.diskMibMs / SECOND_MS,
      },
      bandwidth_bytes,
      by_shape: [...shapes]
        .map(([shape, ofShape]) => ({ shape, count: ofShape.sandboxes.size, vcpu_seconds: vcpuSeconds(ofShape) }))
        .sort((a, b) => b.vcpu_seconds - a.vcpu_seconds),
    },
  };
}

export async function accountSeries(
  table: Table,
  accountId: string,
  query: WindowQuery & { bucket?: Bucket },
  now: number = Date.now(),
): Promise<AccountSeries> {
  const { bucket = 'day' } = query;
  const window = metricsWindow(query, now, 7);
  const buckets = new Map(
    cut(window, bucket).map(({ from }) => [bucketStart(from, bucket), { spawned: 0, destroyed: 0, ran: new Set() }]),
  );
  const count = (what: 'spawned' | 'destroyed', at: number | undefined): void => {
    const counts = isIn(window, at) && buckets.get(bucketStart(at, bucket));
    if (counts) counts[what]++;
  };
  for (const { created_at, destroyed_at } of (await lifetimesSince(table, accountId, window.from)).lifetimes) {
    count('spawned', created_at);
    count('destroyed', destroyed_at);
  }
  for await (const spans of accountSpans(table, accountId, window, now)) {
    for (const span of spans.filter(({ entry }) => !entry.builder)) {
      for (const { from } of cut(span, bucket)) buckets.get(bucketStart(from, bucket))?.ran.add(span.entry.sandbox_id);
    }
  }
  return {
    from: timestamp(window.from),
    to: timestamp(window.to),
    bucket,
    buckets: [...buckets].map(([at, { ran, ...counts }]) => ({ ts: timestamp(at), ...counts, running: ran.size })),
  };
}
