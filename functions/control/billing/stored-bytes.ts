import type { Table } from '../../../shared/aws/table.ts';
import { checkpointsOf } from '../../../shared/store/checkpoints.ts';
import type { Pairs } from '../../../shared/store/pairs.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import type { SavedState } from '../../../shared/store/sandbox-state.ts';

type Holder = Pick<SandboxItem, 'id' | 'labels' | 'saved'>;

export function hasLabels(labels: Pairs, wanted: Pairs): boolean {
  return wanted.every(([key, value]) => labels.some((label) => label[0] === key && label[1] === value));
}

async function livingSandboxes(table: Table, accountId: string): Promise<Holder[]> {
  const lists = ['ACTIVE', 'RESTING'].map((kind) =>
    table.collect<Holder>({ index: 'by_activity', partition: `${kind}#${accountId}`, only: ['id', 'labels', 'saved'] }),
  );
  return (await Promise.all(lists)).flat();
}

/**
 * The size of the snapshots that sandboxes and their checkpoints hold now, without the base images. One that several
 * hold counts once. Different snapshots each count in full, even where they share packs.
 */
export async function storedBytes(
  table: Table,
  accountId: string,
  only: { sandbox?: Holder; labels: Pairs },
): Promise<number> {
  const all = only.sandbox ? [only.sandbox] : await livingSandboxes(table, accountId);
  const sandboxes = all.filter(({ labels }) => hasLabels(labels, only.labels));
  const ids = only.sandbox || only.labels.length > 0 ? new Set(sandboxes.map(({ id }) => id)) : undefined;
  const held: (SavedState | undefined)[] = sandboxes.map(({ saved }) => saved);
  for await (const { sandbox_id, status, saved } of checkpointsOf(table, accountId)) {
    if (status === 'ready' && (ids?.has(sandbox_id) ?? true)) held.push(saved);
  }
  const sizes = new Map(held.map((saved) => [saved?.ref, saved?.stored_bytes ?? 0]));
  return [...sizes.values()].reduce((sum, bytes) => sum + bytes, 0);
}
