import { timestamp } from '../../../../shared/time.ts';
import { Ok, PageQuery, pageOf } from '../../../../shared/wire/common.ts';
import {
  CreateWebhook,
  DeliveryView,
  ListDeliveries,
  PatchWebhook,
  RotateSecret,
  WebhookView,
} from '../../../../shared/wire/webhooks.ts';
import {
  createWebhook,
  deliveriesOf,
  ownWebhook,
  patchWebhook,
  pingWebhook,
  retryDelivery,
  rotateSecret,
  type WithSecret,
} from '../../../control/events/webhooks.ts';
import { paged } from '../../../control/paging.ts';
import { type DeliveryItem, type WebhookItem, webhooksOf } from '../../../control/store/webhooks.ts';
import type { AddRoute } from '../../http/context.ts';

const WEBHOOKS = '/v1/webhooks';
const WEBHOOK = `${WEBHOOKS}/:id`;
const DELIVERIES = `${WEBHOOK}/deliveries`;

function webhookView(webhook: WebhookItem): WebhookView {
  const { id, url, events, description, enabled, created_by, created_at } = webhook;
  return { id, url, events, description, enabled, created_by, created_at: timestamp(created_at) };
}

const viewWithSecret = ({ webhook, secret }: WithSecret): WebhookView => ({ ...webhookView(webhook), secret });

function deliveryView(delivery: DeliveryItem): DeliveryView {
  const { body, status, attempts, response_status, reason, attempted_at, due_at } = delivery;
  return {
    ...{ event: JSON.parse(body), status, attempts, response_status, reason },
    attempted_at: timestamp(attempted_at),
    next_attempt_at: status === 'pending' ? timestamp(due_at) : undefined,
  };
}

export function webhookRoutes(add: AddRoute): void {
  add(
    {
      method: 'POST',
      path: WEBHOOKS,
      summary: 'Create a webhook',
      once: 'resumable',
      body: CreateWebhook,
      data: WebhookView,
    },
    async ({ caller, body }) => viewWithSecret(await createWebhook(caller, body)),
  );

  add(
    { method: 'GET', path: WEBHOOKS, summary: 'List webhooks', query: PageQuery, data: pageOf(WebhookView) },
    async ({ caller, query }) => paged(await webhooksOf(caller.table, caller.actor.account_id), query, webhookView),
  );

  add({ method: 'GET', path: WEBHOOK, summary: 'Describe a webhook', data: WebhookView }, async ({ caller, param }) =>
    webhookView(await ownWebhook(caller, param('id'))),
  );

  add(
    { method: 'PATCH', path: WEBHOOK, summary: 'Change a webhook', body: PatchWebhook, data: WebhookView },
    async ({ caller, param, body }) =>
      webhookView(await patchWebhook(caller, await ownWebhook(caller, param('id')), body)),
  );

  add({ method: 'DELETE', path: WEBHOOK, summary: 'Delete a webhook', data: Ok }, async ({ caller, param }) => {
    await caller.table.delete(await ownWebhook(caller, param('id')));
    return { ok: true } as const;
  });

  add(
    {
      method: 'POST',
      path: `${WEBHOOK}/rotate`,
      summary: 'Make a new secret',
      once: 'unrepeatable',
      body: RotateSecret,
      data: WebhookView,
    },
    async ({ caller, param, body }) =>
      viewWithSecret(await rotateSecret(caller, await ownWebhook(caller, param('id')), body.overlap_seconds)),
  );

  add(
    { method: 'POST', path: `${WEBHOOK}/ping`, summary: 'Send a test event', once: 'resumable', data: DeliveryView },
    async ({ caller, param }) => deliveryView(await pingWebhook(caller, await ownWebhook(caller, param('id')))),
  );

  add(
    {
      method: 'GET',
      path: DELIVERIES,
      summary: 'List deliveries, newest first',
      query: ListDeliveries,
      data: pageOf(DeliveryView),
    },
    async ({ caller, param, query }) => {
      const deliveries = await deliveriesOf(caller, await ownWebhook(caller, param('id')), query.before);
      return paged(deliveries, query, deliveryView, ({ status }) => status === (query.status ?? status));
    },
  );

  add(
    { method: 'POST', path: `${DELIVERIES}/:event_id/retry`, summary: 'Deliver an event again', data: DeliveryView },
    async ({ caller, param }) =>
      deliveryView(await retryDelivery(caller, await ownWebhook(caller, param('id')), param('event_id'))),
  );
}
