import type { Table } from '../../../shared/aws/table.ts';
import type { Status } from '../../../shared/lifecycle.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { activeSandboxesOf, sandboxesOf } from '../../../shared/store/sandboxes.ts';
import type { Page, PageQuery } from '../../../shared/wire/common.ts';
import { hasLabels } from '../billing/stored-bytes.ts';
import { paged, pagedWithTotal } from '../paging.ts';
import { totalOf, totalsOf } from '../store/totals.ts';

/** With these a sandbox is always on a host, so the list need not pass the paused and the dead. */
const HOSTED: (Status | undefined)[] = ['creating', 'running', 'pausing', 'resuming'];

/** Newest first. Without `labels` it reads no further than the page. */
export async function listSandboxes<View>(
  table: Table,
  accountId: string,
  query: PageQuery & { status?: Status; labels?: Record<string, string> },
  view: (item: SandboxItem) => View,
): Promise<Page<View>> {
  const labels = Object.entries(query.labels ?? {});
  const hasStatus = (status: Status): boolean => (query.status ?? status) === status;
  const matches = (item: SandboxItem): boolean =>
    !item.builds && hasStatus(item.status) && hasLabels(item.labels, labels);
  if (HOSTED.includes(query.status)) return paged(activeSandboxesOf(table, accountId, true), query, view, matches);
  if (labels.length > 0) return paged(sandboxesOf(table, accountId), query, view, matches);

  const items = sandboxesOf(table, accountId, { pageSize: query.status ? undefined : query.offset + query.limit + 1 });
  const count = async (): Promise<number> => totalOf(await totalsOf(table, accountId), hasStatus);
  return pagedWithTotal(items, query, view, matches, count);
}
