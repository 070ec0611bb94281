// Takes one transition out of the outbox, but only after every webhook has its delivery stored and the bus has it.
import type { Key } from '../../../shared/aws/table.ts';
import { isUnsent, markSent, type OutboxEntry, postpone } from '../../../shared/store/outbox.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { timestamp } from '../../../shared/time.ts';
import { MINUTE_MS, SECOND_MS } from '../../../shared/units.ts';
import type { SandboxEvent } from '../../../shared/wire/events.ts';
import { type DeliveryItem, insertDelivery, webhooksOf } from '../../control/store/webhooks.ts';
import type { DispatchServices } from './services.ts';

/** An entry that fails waits as long again as it has already, within these. It is never given up. */
const RETRY_MIN_MS = 2 * SECOND_MS;
const RETRY_MAX_MS = 5 * MINUTE_MS;

function eventOf({ event, unsent }: OutboxEntry, labels: Record<string, string>): SandboxEvent {
  const { id, at, from, to, reason, actor, cause, request_id } = event;
  const { account_id, sandbox_id, name } = unsent;
  return {
    version: 1,
    id: `evt-${id}`,
    type: `sandbox.${to}`,
    timestamp: timestamp(at),
    account_id,
    data: { sandbox_id, name, labels, status: to, previous_status: from, reason, actor, cause, request_id },
  };
}

async function sendOut(
  { table, bus }: DispatchServices,
  entry: OutboxEntry,
  onStored: (delivery: DeliveryItem) => void,
): Promise<void> {
  const { at, to } = entry.event;
  const webhooks = (await webhooksOf(table, entry.unsent.account_id)).filter(
    ({ enabled, events, created_at }) => enabled && created_at <= at && (events?.includes(`sandbox.${to}`) ?? true),
  );
  if (webhooks.length === 0 && !bus) return;
  const sandbox = await getSandbox(table, entry.unsent.sandbox_id);
  const event = eventOf(entry, Object.fromEntries(sandbox?.labels ?? []));
  for (const webhook of webhooks) {
    const delivery = await insertDelivery(table, webhook, event);
    if (delivery) onStored(delivery);
  }
  await bus?.put(event);
}

export async function publish(
  services: DispatchServices,
  key: Key,
  now: number,
  onStored: (delivery: DeliveryItem) => void,
): Promise<void> {
  const { table } = services;
  const entry = await table.get<Key>(key);
  if (!isUnsent(entry) || entry.due_at > now) return;
  try {
    await sendOut(services, entry, onStored);
  } catch (error) {
    await postpone(table, entry, now + Math.min(Math.max(now - entry.event.at, RETRY_MIN_MS), RETRY_MAX_MS));
    throw error;
  }
  await markSent(table, entry);
}
