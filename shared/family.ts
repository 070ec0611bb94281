import { isEndingOrEnded } from './lifecycle.ts';
import type { CheckpointView } from './wire/checkpoints.ts';
import type { SandboxView } from './wire/sandboxes.ts';

export interface Member {
  kind: 'sandbox' | 'checkpoint';
  id: string;
  name: string;
  status: SandboxView['status'] | CheckpointView['status'];
  created_at: string;
  children: Member[];
}

/**
 * The families of forks and checkpoints, oldest first, or only that of one sandbox. A sandbox that has ended is shown
 * only where something descends from it.
 */
export function families(sandboxes: SandboxView[], checkpoints: CheckpointView[], of?: string): Member[] {
  const entries = [
    ...sandboxes.map((item) => ({ item, kind: 'sandbox' as const, parents: [item.snapshot_id, item.forked_from] })),
    ...checkpoints.map((item) => ({ item, kind: 'checkpoint' as const, parents: [item.sandbox_id] })),
  ].sort((a, b) => a.item.created_at.localeCompare(b.item.created_at) || a.item.id.localeCompare(b.item.id));
  const members = new Map<string | undefined, Member>();
  for (const { item, kind } of entries) {
    const { id, name, status, created_at } = item;
    members.set(id, { kind, id, name, status, created_at, children: [] });
  }
  const roots: Member[] = [];
  for (const { item, parents } of entries) {
    const parent = members.get(parents.find((id) => members.has(id)));
    (parent?.children ?? roots).push(members.get(item.id) as Member);
  }

  const ended = new Set(sandboxes.filter(({ id, status }) => isEndingOrEnded(status) && id !== of).map(({ id }) => id));
  const pruned = (siblings: Member[]): Member[] =>
    siblings
      .map((member) => ({ ...member, children: pruned(member.children) }))
      .filter(({ id, children }) => children.length > 0 || !ended.has(id));
  const holds = ({ id, children }: Member): boolean => id === of || children.some(holds);
  return pruned(of ? roots.filter(holds) : roots);
}
