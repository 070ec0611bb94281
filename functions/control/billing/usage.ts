import type { Table } from '../../../shared/aws/table.ts';
import { invalid, TorporError } from '../../../shared/errors.ts';
import { idPattern } from '../../../shared/ids.ts';
import type { Entry } from '../../../shared/store/ledger.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { timestamp } from '../../../shared/time.ts';
import { DAY_MS, SECOND_MS } from '../../../shared/units.ts';
import type { Amounts, Usage, UsageQuery, UsageRow } from '../../../shared/wire/usage.ts';
import type { Window } from '../store/day-pages.ts';
import { costOf, MICROCREDITS, type RateCard, rateCards } from '../store/rates.ts';
import { getSummary, type SandboxSummary } from '../store/retention.ts';
import { accountSpans, sandboxSpans } from './spans.ts';
import { hasLabels, storedBytes } from './stored-bytes.ts';
import { bucketStart, cut, ROWS_MAX, windowOf } from './windows.ts';

const DEFAULT_WINDOW_MS = 30 * DAY_MS;

type Group = UsageRow['group'];

/** Whole numbers until they are shown. */
class Sum {
  #ms = 0;
  #cpuPctMs = 0;
  #memMibMs = 0;
  #microcredits = 0;

  add(entry: Entry, { from, to }: Window, microcredits: number): void {
    this.#ms += to - from;
    this.#cpuPctMs += (to - from) * entry.cpu_pct;
    this.#memMibMs += (to - from) * entry.mem_mib;
    this.#microcredits += microcredits;
  }

  get amounts(): Amounts {
    return {
      running_seconds: this.#ms / SECOND_MS,
      vcpu_seconds: this.#cpuPctMs / (100 * SECOND_MS),
      mem_mib_seconds: this.#memMibMs / SECOND_MS,
      credits: this.#microcredits / MICROCREDITS,
      running_ms: this.#ms,
      microcredits: this.#microcredits,
    };
  }
}

function groupOf(entry: Entry, by: string | undefined): Group {
  if (by === undefined) return undefined;
  if (by === 'sandbox') return entry.sandbox_id;
  if (by === 'shape') return entry.shape;
  return entry.labels.find(([key]) => by === `label:${key}`)?.[1] ?? null;
}

/** Sums by bucket and group. Without groups, a bucket in which nothing ran still has its row. */
class Rows {
  readonly #query: UsageQuery;
  readonly #buckets: Map<number, Window & { sums: Map<Group, Sum> }>;
  #count = 0;

  constructor(window: Window, query: UsageQuery) {
    this.#query = query;
    const empty = (): Map<Group, Sum> => new Map(query.group_by ? [] : [[undefined, new Sum()]]);
    this.#buckets = new Map(cut(window, query.bucket).map((part) => [this.#key(part), { ...part, sums: empty() }]));
  }

  add(entry: Entry, part: Window, microcredits: number): void {
    const sums = this.#buckets.get(this.#key(part))?.sums;
    const group = groupOf(entry, this.#query.group_by);
    if (!sums?.has(group)) {
      if (++this.#count > ROWS_MAX) throw invalid('group_by', `gives more than ${ROWS_MAX} rows: shorten the window`);
      sums?.set(group, new Sum());
    }
    sums?.get(group)?.add(entry, part, microcredits);
  }

  list(): UsageRow[] {
    return [...this.#buckets.values()].flatMap(({ from, to, sums }) =>
      [...sums]
        .sort(([a], [b]) => ((a ?? '') < (b ?? '') ? -1 : 1))
        .map(([group, { amounts }]) => ({ from: timestamp(from), to: timestamp(to), group, ...amounts })),
    );
  }

  #key({ from }: Window): number {
    return this.#query.bucket ? bucketStart(from, this.#query.bucket) : 0;
  }
}

/** Unlike other routes this one answers for template builders and deleted sandboxes too, since they are on the bill. */
async function billedSandbox(table: Table, accountId: string, id: string): Promise<SandboxItem | SandboxSummary> {
  const item = idPattern('sb').test(id)
    ? ((await getSandbox(table, id)) ?? (await getSummary(table, accountId, id)))
    : undefined;
  if (item?.account_id !== accountId) throw new TorporError('not_found', 'There is no such sandbox.');
  return item;
}

export async function usageOf(
  table: Table,
  accountId: string,
  query: UsageQuery,
  now: number = Date.now(),
): Promise<Usage> {
  const sandbox = query.sandbox_id === undefined ? undefined : await billedSandbox(table, accountId, query.sandbox_id);
  const window = windowOf(query, now, (to) => sandbox?.created_at ?? to - DEFAULT_WINDOW_MS);
  const labels = Object.entries(query.labels ?? {});
  const total = new Sum();
  const rows = new Rows(window, query);

  let cards: RateCard[] = [];
  const pages = sandbox ? sandboxSpans(table, sandbox, window, now) : accountSpans(table, accountId, window, now);
  for await (const spans of pages) {
    if (spans.some(({ entry }) => (entry.cards ?? 1) > cards.length)) cards = await rateCards(table);
    for (const { entry, ...span } of spans) {
      if (!hasLabels(entry.labels, labels)) continue;
      for (const part of cut(span, query.bucket)) {
        const cost = costOf(entry, cards, part);
        total.add(entry, part, cost);
        rows.add(entry, part, cost);
      }
    }
  }
  return {
    account_id: accountId,
    sandbox_id: sandbox?.id,
    from: timestamp(window.from),
    to: timestamp(window.to),
    ...total.amounts,
    stored_bytes: await storedBytes(table, accountId, { sandbox: sandbox && { labels: [], ...sandbox }, labels }),
    rows: query.bucket || query.group_by ? rows.list() : undefined,
  };
}
