import type { CreateWebhook, ListDeliveries, PatchWebhook, RotateSecret } from '../../shared/wire/webhooks.ts';
import { idempotentBody, withBody, withQuery } from '../http/call.ts';
import { type Listing, listing } from '../http/listing.ts';
import type { CallOptions, Delivery, Fields, Filter, MakeOptions, WebhookInfo } from '../types.ts';
import { Resource } from './resource.ts';

type WithSecret = WebhookInfo & { secret: string };

/** URLs that are told of each change of a sandbox's status. `verifyWebhook` checks what arrives there. */
export class Webhooks extends Resource {
  /** `secret` is shown only this once. */
  create(options: Fields<typeof CreateWebhook, MakeOptions>): Promise<WithSecret> {
    return this.transport.json('POST /v1/webhooks', idempotentBody(options));
  }

  list({ signal }: CallOptions = {}): Listing<WebhookInfo> {
    return listing(this.transport, 'GET /v1/webhooks', { signal });
  }

  get(id: string, { signal }: CallOptions = {}): Promise<WebhookInfo> {
    return this.transport.json('GET /v1/webhooks/{id}', { params: [id], signal });
  }

  update(id: string, changes: Fields<typeof PatchWebhook>): Promise<WebhookInfo> {
    return this.transport.json('PATCH /v1/webhooks/{id}', { ...withBody(changes), params: [id] });
  }

  delete(id: string, { signal }: CallOptions = {}): Promise<void> {
    return this.transport.remove('DELETE /v1/webhooks/{id}', { params: [id], signal });
  }

  /** Makes a new secret. The old one signs too for `overlap_seconds`, by default a day. */
  rotate(id: string, options: Fields<typeof RotateSecret, MakeOptions> = {}): Promise<WithSecret> {
    return this.transport.json('POST /v1/webhooks/{id}/rotate', { ...idempotentBody(options), params: [id] });
  }

  /** Queues a `webhook.ping` event. */
  ping(id: string, options: MakeOptions = {}): Promise<Delivery> {
    return this.transport.json('POST /v1/webhooks/{id}/ping', { ...idempotentBody(options), params: [id] });
  }

  /** Newest first. */
  deliveries(id: string, filter: Filter<typeof ListDeliveries> = {}): Listing<Delivery> {
    return listing(this.transport, 'GET /v1/webhooks/{id}/deliveries', { ...withQuery(filter), params: [id] });
  }

  /** Sends an event again. */
  retry(id: string, eventId: string, { signal }: CallOptions = {}): Promise<Delivery> {
    return this.transport.json('POST /v1/webhooks/{id}/deliveries/{event}/retry', { params: [id, eventId], signal });
  }
}
