// One attempt at one delivery. It is claimed before the POST, so workers that overlap do not both send, and it stays
// due until its result is stored, so a worker that dies costs at most a second POST.
import type { Key } from '../../../shared/aws/table.ts';
import { hasCode, messageOf } from '../../../shared/errors.ts';
import { HOUR_MS, MINUTE_MS, SECOND_MS } from '../../../shared/units.ts';
import { type DeliveryItem, getWebhook, type WebhookItem, withDeliveryKeys } from '../../control/store/webhooks.ts';
import { POST_TIMEOUT_MS, post, signedHeaders } from './post.ts';
import type { DispatchServices } from './services.ts';

/** After each failed attempt but the last: eight attempts in about a day. */
export const RETRY_WAITS_MS = [
  5 * SECOND_MS,
  MINUTE_MS,
  5 * MINUTE_MS,
  30 * MINUTE_MS,
  2 * HOUR_MS,
  6 * HOUR_MS,
  15 * HOUR_MS,
];
const CLAIM_MS = 3 * POST_TIMEOUT_MS;
const CAUSE_MAX_CHARS = 200;

/** It has a reason unless it worked. */
type Result = Pick<DeliveryItem, 'response_status' | 'reason'>;

function secretsOf({ secrets }: DispatchServices, webhook: WebhookItem, now: number): Promise<string[]> {
  const { id, retiring } = webhook;
  const inUse = retiring && retiring.until > now ? [webhook, retiring] : [webhook];
  return Promise.all(inUse.map(({ sealed_secret }) => secrets.open(sealed_secret, { purpose: 'webhook', id })));
}

async function attempt(
  services: DispatchServices,
  webhook: WebhookItem,
  { event_id, body }: DeliveryItem,
  now: number,
): Promise<Result> {
  let secrets: string[];
  try {
    secrets = await secretsOf(services, webhook, now);
  } catch (error) {
    // A key service that is away uses up no attempt.
    if (!hasCode(error, 'conflict')) throw error;
    return { reason: "The webhook's secret cannot be decrypted with this deployment's key. Rotate it." };
  }
  return post(services.dial, new URL(webhook.url), signedHeaders(secrets, event_id, body, Date.now()), body).then(
    (status) => ({
      response_status: status,
      reason: status >= 200 && status < 300 ? undefined : `The server answered ${status}.`,
    }),
    (error: NodeJS.ErrnoException) => ({
      reason: `The request failed: ${(error.code ?? messageOf(error)).slice(0, CAUSE_MAX_CHARS)}.`,
    }),
  );
}

export async function deliver(services: DispatchServices, key: Key, now: number): Promise<void> {
  const { table, eventQueues } = services;
  const seen = await table.get<DeliveryItem>(key);
  if (seen?.status !== 'pending' || seen.due_at > now) return;
  const claimed = await table.advance({ ...seen, due_at: now + CLAIM_MS });
  if (!claimed) return;
  // This write is lost only to a worker that has taken over, or to a user who has asked for a retry.
  const store = (fields: Partial<DeliveryItem>): Promise<unknown> =>
    table.advance(withDeliveryKeys({ ...claimed, ...fields }));

  const { account_id, webhook_id, event_id, body, attempts } = claimed;
  const webhook = await getWebhook(table, account_id, webhook_id);
  if (!webhook?.enabled) {
    await store({ status: 'cancelled', reason: `The webhook was ${webhook ? 'disabled' : 'deleted'}.` });
    return;
  }
  const { response_status, reason } = await attempt(services, webhook, claimed, now);
  const waitMs = RETRY_WAITS_MS[attempts];
  const status = !reason ? 'delivered' : waitMs === undefined ? 'failed' : 'pending';
  if (status === 'failed') {
    await eventQueues.deadLetter({ type: 'delivery.failed', account_id, webhook_id, event_id, reason, event: body });
  }
  const due_at = now + (waitMs ?? 0);
  await store({ status, response_status, reason, attempts: attempts + 1, attempted_at: now, due_at });
}
