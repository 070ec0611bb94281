import { isIP } from 'node:net';
import { encodeTime } from 'ulid';
import { invalid, TorporError } from '../../../shared/errors.ts';
import { idPattern } from '../../../shared/ids.ts';
import { AddressPolicy, rangesFromEnvironment } from '../../../shared/network/address-policy.ts';
import { hostOf } from '../../../shared/network/dial.ts';
import { timestamp } from '../../../shared/time.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import type { CreateWebhook, PatchWebhook } from '../../../shared/wire/webhooks.ts';
import type { Caller } from '../caller.ts';
import { madeEarlier, stableId, stableSecret } from '../idempotency/attempt.ts';
import { LISTED_MAX } from '../paging.ts';
import {
  type DeliveryItem,
  deliveryKey,
  deliveryPartition,
  getWebhook,
  insertDelivery,
  SECRET_PREFIX,
  WEBHOOKS_PER_ACCOUNT_MAX,
  type WebhookItem,
  webhookKey,
  webhooksOf,
  withDeliveryKeys,
} from '../store/webhooks.ts';

const OVERLAP_SECONDS = 86400;

/** A secret is shown only when it is made. */
export type WithSecret = { webhook: WebhookItem; secret: string };

export async function ownWebhook({ table, actor }: Caller, id: string): Promise<WebhookItem> {
  const webhook = await getWebhook(table, actor.account_id, id);
  if (!webhook) throw new TorporError('not_found', 'There is no such webhook.');
  return webhook;
}

/** Gives an early error. Safety comes from the check at every connection. */
function checkUrl(url: string | undefined): void {
  const host = url ? hostOf(new URL(url)) : '';
  if (isIP(host) && new AddressPolicy(rangesFromEnvironment()).classify(host) === 'refused') {
    throw invalid('url', 'has an address that this deployment may not contact');
  }
}

async function newSecret(caller: Caller, id: string): Promise<{ secret: string; sealed_secret: string }> {
  const secret = `${SECRET_PREFIX}${Buffer.from(stableSecret(caller), 'base64url').toString('base64')}`;
  return { secret, sealed_secret: await caller.secrets.seal(secret, { purpose: 'webhook', id }) };
}

export async function createWebhook(caller: Caller, request: CreateWebhook): Promise<WithSecret> {
  const { table, actor } = caller;
  checkUrl(request.url);
  const id = stableId(caller, 'wh');
  const { secret, sealed_secret } = await newSecret(caller, id);
  const made = await madeEarlier(caller, () => getWebhook(table, actor.account_id, id));
  if (made) return { webhook: made, secret };
  if ((await webhooksOf(table, actor.account_id)).length >= WEBHOOKS_PER_ACCOUNT_MAX) {
    throw new TorporError('conflict', `An account may have ${WEBHOOKS_PER_ACCOUNT_MAX} webhooks. Delete one first.`);
  }
  const webhook: WebhookItem = {
    ...webhookKey(actor.account_id, id),
    ...{ generation: 0, id, account_id: actor.account_id, created_by: actor.id, created_at: Date.now(), sealed_secret },
    ...{ enabled: true, ...request, events: request.events ?? undefined },
  };
  await table.advance(webhook);
  return { webhook, secret };
}

export function patchWebhook({ table }: Caller, seen: WebhookItem, request: PatchWebhook): Promise<WebhookItem> {
  checkUrl(request.url);
  const { events, ...plain } = request;
  return table.change(seen, (newest) => ({
    ...newest,
    ...plain,
    ...(events !== undefined && { events: events ?? undefined }),
  }));
}

export async function rotateSecret(
  caller: Caller,
  seen: WebhookItem,
  overlapSeconds: number = OVERLAP_SECONDS,
): Promise<WithSecret> {
  const { secret, sealed_secret } = await newSecret(caller, seen.id);
  const until = Date.now() + overlapSeconds * SECOND_MS;
  const webhook = await caller.table.change(seen, (newest) => ({
    ...newest,
    sealed_secret,
    retiring: overlapSeconds > 0 ? { sealed_secret: newest.sealed_secret, until } : undefined,
  }));
  return { webhook, secret };
}

function requireEnabled({ enabled }: WebhookItem): void {
  if (!enabled) throw new TorporError('wrong_state', 'The webhook is disabled.');
}

async function ownDelivery({ table }: Caller, webhook: WebhookItem, eventId: string): Promise<DeliveryItem> {
  const delivery = idPattern('evt').test(eventId) && (await table.get<DeliveryItem>(deliveryKey(webhook, eventId)));
  if (!delivery) throw new TorporError('not_found', 'There is no such delivery.');
  return delivery;
}

export async function pingWebhook(caller: Caller, webhook: WebhookItem): Promise<DeliveryItem> {
  requireEnabled(webhook);
  const id = stableId(caller, 'evt');
  const about = { timestamp: timestamp(Date.now()), account_id: webhook.account_id, data: { webhook_id: webhook.id } };
  const stored = await insertDelivery(caller.table, webhook, { version: 1, id, type: 'webhook.ping', ...about });
  return stored ?? ownDelivery(caller, webhook, id);
}

/** Sends it again now, with a whole new set of attempts. */
export async function retryDelivery(caller: Caller, webhook: WebhookItem, eventId: string): Promise<DeliveryItem> {
  requireEnabled(webhook);
  return caller.table.change(await ownDelivery(caller, webhook, eventId), (delivery) =>
    withDeliveryKeys({ ...delivery, status: 'pending', attempts: 0, due_at: Date.now() }),
  );
}

/** Newest first. An event's id starts with its time. */
export function deliveriesOf({ table }: Caller, webhook: WebhookItem, before?: string): Promise<DeliveryItem[]> {
  const bound = before && `evt-${encodeTime(Math.max(Date.parse(before), 0), 10).toLowerCase()}`;
  const older = bound && { range: '#sk < :bound', values: { ':bound': bound } };
  return table.collect<DeliveryItem>({ partition: deliveryPartition(webhook), descending: true, ...older }, LISTED_MAX);
}
