import type { KeyObject } from 'node:crypto';
import type { Handler, Route } from '../../shared/http/route.ts';
import type { Presets } from '../../shared/network/egress-rules.ts';
import type { KeyItem } from '../../shared/store/accounts.ts';
import type { Services } from '../services.ts';
import type { EventQueues } from '../workers/triggers/event-queues.ts';
import type { Attempt } from './idempotency/attempt.ts';

export interface ApiServices extends Services {
  eventQueues: EventQueues;
  ticketKey: KeyObject;
  region: string;
  presets: Presets;
  /** Without one there are no previews. */
  previewUrl?: URL;
}

/** One authenticated request, as the domain functions see it. */
export interface Caller extends ApiServices {
  /** `sandbox_id` and `token_hash` are set for a sandbox's token. */
  key: Pick<KeyItem, 'id' | 'account_id' | 'operator'> & { sandbox_id?: string; token_hash?: string };
  /** Set for the worker that builds templates, whose sandboxes no key can reach. */
  builder?: boolean;
  requestId: string;
  /** What the client calls itself, so that a pause `when_idle` does not wait for its own streams. */
  clientId?: string;
  /** Set under an `Idempotency-Key`. */
  attempt?: Attempt;
  /** Aborts when the client has gone, or its credential is revoked. */
  signal: AbortSignal;
  /** Aborts only for the latter, and so also ends work that outlives its client. */
  revoked?: AbortSignal;
}

export interface ApiEnv {
  Variables: { requestId: string };
}

/** Adds a route to the app and to `/openapi.json`. */
export type AddRoute<Admitted = { caller: Caller }> = <Query, Body, Data>(
  contract: Route<Query, Body, Data>,
  handler: Handler<Admitted, Query, Body, Data>,
) => void;
