import type { Table } from '../../../shared/aws/table.ts';
import { TorporError } from '../../../shared/errors.ts';
import { EVENT_MAX_BYTES } from '../../../shared/wire/triggers.ts';
import { type Arrival, isWaiting, type RunItem, recordArrival } from '../store/trigger-runs.ts';
import type { TriggerItem } from '../store/triggers.ts';
import type { EventQueues } from './event-queues.ts';

export interface IntakeServices {
  table: Table;
  eventQueues: EventQueues;
}

export async function accept(
  { table, eventQueues }: IntakeServices,
  trigger: TriggerItem,
  arrival: Arrival,
): Promise<{ run: RunItem; duplicate: boolean }> {
  const bytes = Buffer.byteLength(arrival.event);
  if (bytes > EVENT_MAX_BYTES) {
    throw new TorporError('too_large', `The event has ${bytes} bytes, and the limit is ${EVENT_MAX_BYTES}.`);
  }
  const accepted = await recordArrival(table, trigger, arrival);
  // A duplicate is queued too, since the first delivery's worker may have died before it could.
  if (isWaiting(accepted.run)) await eventQueues.queueRun(accepted.run);
  return accepted;
}
