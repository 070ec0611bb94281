import type { Notice } from '../shared/protocols/guest/messages.ts';
import { NOTICES_MAX } from '../shared/protocols/guest/protocol.ts';
import { Condition } from './condition.ts';

let pending: Notice[] = [];
const changed = new Condition();

/** Queues a notice for the host. Exits are dropped when the queue is nearly full, to keep room for a pause or a delete. */
export function notify(notice: Notice): void {
  const repeated = notice.type === 'self' && pending.some((old) => old.type === 'self' && old.action === notice.action);
  if (repeated || (notice.type === 'exit' && pending.length >= NOTICES_MAX - 2)) return;
  pending.push(notice);
  changed.notify();
}

/** Leaves the notices queued, so that none is lost if the connection breaks during the wait. */
export async function awaitNotices(waitMs: number): Promise<{ any: boolean }> {
  return { any: await changed.until(() => pending.length > 0, waitMs) };
}

export function takeNotices(): Notice[] {
  const taken = pending;
  pending = [];
  return taken;
}
