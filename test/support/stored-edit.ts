import { stateOf } from '../../shared/store/sandbox-state.ts';

/** The edit that gives an item these stored attributes, for tests that put a sandbox in a state without a host. */
export function storedEdit(item, attributes) {
  if (!attributes?.status) return attributes;
  const { status, owner: _, unsaved: __, cold, rollback, source, leaving, interrupted, reason, ...rest } = attributes;
  const { owner, unsaved } = { ...item, ...attributes };
  const stillLeaving = 'leaving' in attributes ? leaving : status === 'paused' && item.leaving;
  const stored = { status, owner, unsaved, cold, rollback, source, leaving: stillLeaving, interrupted, reason };
  return { ...rest, state: stateOf(stored) };
}
