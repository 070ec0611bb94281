import type { KeyObject } from 'node:crypto';
import { requiredSetting } from '../../shared/config.ts';
import { TorporError } from '../../shared/errors.ts';
import type { Presets } from '../../shared/network/egress-rules.ts';
import type { KeyItem } from '../../shared/store/accounts.ts';
import { signingKey } from '../../shared/tickets.ts';
import { EventQueues } from './events/event-queues.ts';
import type { Attempt } from './idempotency/attempt.ts';
import { parsePresets } from './network/presets.ts';
import { parsePreviewUrl } from './network/preview-url.ts';
import type { Services } from './services.ts';
import { servicesFromEnvironment } from './services.ts';

export interface ControlServices extends Services {
  eventQueues: EventQueues;
  ticketKey: KeyObject;
  region: string;
  presets: Presets;
  /** Without one there are no previews. */
  previewUrl?: URL;
}

/** One authenticated request, as the domain functions see it. */
export interface Caller extends ControlServices {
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

export function controlServicesFromEnvironment(): ControlServices {
  return {
    ...servicesFromEnvironment(),
    eventQueues: EventQueues.fromEnvironment(),
    ticketKey: signingKey(requiredSetting('TORPOR_TICKET_PRIVATE_KEY')),
    region: requiredSetting('AWS_REGION'),
    presets: parsePresets(process.env.TORPOR_EGRESS_PRESETS),
    previewUrl: parsePreviewUrl(process.env.TORPOR_PREVIEW_URL),
  };
}

export function requireOperator({ key }: Caller, what: string): void {
  if (!key.operator) throw new TorporError('forbidden', `${what} needs an operator key.`);
}
