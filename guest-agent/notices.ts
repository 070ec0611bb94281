import type { Notice } from '../shared/protocols/guest/messages.ts';
import { NOTICES_MAX } from '../shared/protocols/guest/protocol.ts';
import { Condition } from './condition.ts';

let pending: Notice[] = [];
const changed = new Condition();

/** Queues something for the host to hear of. When the queue is full, a process's exit gives way to a request. */
export function notify(notice: Notice): void {
  const repeated = notice.type === 'self' && pending.some((old) => old.type === 'self' && old.action === notice.action);
  if (repeated || (notice.type === 'exit' && pending.length >= NOTICES_MAX - 2)) return;
  pending.push(notice);
  changed.notify();
}

/** Takes nothing, so a wait whose connection has gone loses nothing. */
export async function awaitNotices(waitMs: number): Promise<{ any: boolean }> {
  return { any: await changed.until(() => pending.length > 0, waitMs) };
}

export function takeNotices(): Notice[] {
  const taken = pending;
  pending = [];
  return taken;
}
