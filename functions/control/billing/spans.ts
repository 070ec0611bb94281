import type { Table } from '../../../shared/aws/table.ts';
import { type Entry, runId } from '../../../shared/store/ledger.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { pagesIn, type Window } from '../store/day-pages.ts';
import { allRunsOf, recentRuns, withFiled } from '../store/recent-runs.ts';
import type { SandboxSummary } from '../store/retention.ts';

/** Part of a run. The spans that one read gives never overlap. */
export interface Span extends Window {
  entry: Entry;
}

function spansIn(entries: Entry[], window: Window): Span[] {
  return entries
    .map((entry) => ({ entry, from: Math.max(window.from, entry.started_at), to: Math.min(window.to, entry.ended_at) }))
    .filter(({ from, to }) => from < to);
}

/** All that an account ran inside `window`, a page at a time. */
export async function* accountSpans(
  table: Table,
  accountId: string,
  window: Window,
  now: number,
): AsyncGenerator<Span[]> {
  const recent = await recentRuns(table, accountId, now);
  yield spansIn(await withFiled(table, accountId, recent), window);
  for await (const { entries, within } of pagesIn(table, accountId, window)) {
    // A run that is being filed may be in some of its pages and not yet in others.
    const older = entries.filter((entry) => !recent.has(runId(entry)));
    yield spansIn(older, within);
  }
}

export async function* sandboxSpans(
  table: Table,
  item: SandboxItem | SandboxSummary,
  window: Window,
  now: number,
): AsyncGenerator<Span[]> {
  yield spansIn(await allRunsOf(table, item, now), window);
}
