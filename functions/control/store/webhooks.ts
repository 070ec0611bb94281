// Webhooks and their deliveries. Every key starts with the account's, which keeps hosts away from them.
import { shardOf } from '../../../shared/aws/shards.ts';
import type { Generational, Key, Table } from '../../../shared/aws/table.ts';
import { idPattern } from '../../../shared/ids.ts';
import type { SandboxEventType, TorporEvent } from '../../../shared/wire/events.ts';
import type { DeliveryStatus } from '../../../shared/wire/webhooks.ts';
import { accountPartition } from './accounts.ts';
import { expiring } from './trigger-runs.ts';

export const WEBHOOKS_PER_ACCOUNT_MAX = 20;
export const DELIVERIES_DUE = 'DELIVERIES';
export const SECRET_PREFIX = 'whsec_';

export interface WebhookItem extends Generational {
  id: string;
  account_id: string;
  url: string;
  events?: SandboxEventType[];
  description?: string;
  enabled: boolean;
  created_by: string;
  created_at: number;
  sealed_secret: string;
  /** The secret before the last rotation, and until when it signs too. */
  retiring?: { sealed_secret: string; until: number };
}

export interface DeliveryItem extends Generational {
  account_id: string;
  webhook_id: string;
  event_id: string;
  /** The event as JSON, the same bytes in every attempt. */
  body: string;
  status: DeliveryStatus;
  attempts: number;
  attempted_at?: number;
  response_status?: number;
  reason?: string;
  /** While it is `pending`, when to try next. */
  due_at: number;
}

const webhookPartition = (accountId: string): string => `${accountPartition(accountId)}#WEBHOOKS`;

export const webhookKey = (accountId: string, id: string): Key => ({ pk: webhookPartition(accountId), sk: id });
export const deliveryPartition = ({ account_id, id }: WebhookItem): string =>
  `${accountPartition(account_id)}#DELIVERIES#${id}`;
/** Events' ids sort by age. */
export const deliveryKey = (webhook: WebhookItem, eventId: string): Key => ({
  pk: deliveryPartition(webhook),
  sk: eventId,
});

/** Oldest first. */
export function webhooksOf(table: Table, accountId: string): Promise<WebhookItem[]> {
  return table.collect<WebhookItem>({ partition: webhookPartition(accountId) });
}

export async function getWebhook(table: Table, accountId: string, id: string): Promise<WebhookItem | undefined> {
  return idPattern('wh').test(id) ? table.get<WebhookItem>(webhookKey(accountId, id)) : undefined;
}

export function withDeliveryKeys(delivery: DeliveryItem): DeliveryItem {
  const { status, event_id } = delivery;
  const keys = status === 'pending' ? { due_pk: shardOf(DELIVERIES_DUE, event_id) } : expiring(event_id, Date.now());
  return { ...delivery, ...keys };
}

/** Gives `undefined` if this webhook has had this event already. */
export function insertDelivery(
  table: Table,
  webhook: WebhookItem,
  event: TorporEvent,
): Promise<DeliveryItem | undefined> {
  return table.advance(
    withDeliveryKeys({
      ...deliveryKey(webhook, event.id),
      generation: 0,
      account_id: webhook.account_id,
      webhook_id: webhook.id,
      event_id: event.id,
      body: JSON.stringify(event),
      status: 'pending',
      attempts: 0,
      due_at: Date.now(),
    }),
  );
}
