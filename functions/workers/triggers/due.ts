// What the dispatcher does for triggers. Each takes a key that the index suggested, and decides from the item.
import type { Key } from '../../../shared/aws/table.ts';
import { timestamp } from '../../../shared/time.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { MINUTE_MS, SECOND_MS } from '../../../shared/units.ts';
import { accept, type IntakeServices } from '../../control/events/accept.ts';
import { changeRun, isWaiting, RUN_LEASE_MS, type RunItem } from '../../control/store/trigger-runs.ts';
import { changeTrigger, scheduledAt, type TriggerItem } from '../../control/store/triggers.ts';

/** The longest that a free seat can stay empty when the message for it is lost. */
export const REQUEUE_WAIT_MAX_MS = scaled(10 * MINUTE_MS);

/**
 * A run that waits for a seat is queued by the run that leaves one, so the dispatcher's messages only stand in for a lost
 * one, and can thin out with age. Half of the wait is random, which spreads out a backlog that came all at once.
 */
function requeueWaitMs(run: RunItem, now: number): number {
  if (!isWaiting(run)) return RUN_LEASE_MS;
  const waitMs = Math.min(now - run.created_at, REQUEUE_WAIT_MAX_MS) * (0.5 + Math.random() / 2);
  return Math.max(RUN_LEASE_MS, Math.round(waitMs));
}

/** Queues a run again whose message was lost, or whose worker died. */
export async function requeueOverdue({ table, eventQueues }: IntakeServices, key: Key, now: number): Promise<void> {
  const seen = await table.get<RunItem>(key);
  const isOverdue = ({ ended_at, due_at }: RunItem): boolean => ended_at === undefined && due_at <= now;
  if (!seen || !isOverdue(seen)) return;
  await eventQueues.queueRun(
    await changeRun(table, seen, (run) =>
      isOverdue(run) ? { lease_id: undefined, due_at: now + requeueWaitMs(run, now) } : undefined,
    ),
  );
}

/** Fires a trigger's own schedule. After an outage, one run stands for all that were missed. */
export async function fireSchedule(services: IntakeServices, key: Key, now: number): Promise<void> {
  const trigger = await services.table.get<TriggerItem>(key);
  const { due_at, every_seconds } = trigger ?? {};
  if (!trigger || !every_seconds || due_at === undefined || due_at > now) return;
  const time = timestamp(due_at);
  const event = JSON.stringify({ source: 'torpor', 'detail-type': 'Scheduled Event', time, trigger: trigger.name });
  await accept(services, trigger, { source: 'schedule', event_id: `schedule:${time}`, event });
  const everyMs = every_seconds * SECOND_MS;
  const next = due_at + everyMs * (Math.floor((now - due_at) / everyMs) + 1);
  await changeTrigger(services.table, trigger, (newest) =>
    newest.due_at === due_at ? scheduledAt(newest, next) : undefined,
  );
}
