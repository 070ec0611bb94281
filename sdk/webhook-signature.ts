import { SECOND_MS } from '../shared/units.ts';
import { TorporError } from './errors.ts';
import { concatBytes, fromBase64, utf8, utf8Decoder } from './http/bytes.ts';
import type { TorporEvent } from './types.ts';

const TOLERANCE_DEFAULT_SECONDS = 300;
const SECRET = /^whsec_((?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)$/;
const SIGNATURE = /^v1,([A-Za-z0-9+/]{43}=)$/;
const HMAC = { name: 'HMAC', hash: 'SHA-256' };

export interface WebhookRequest {
  /** Exactly as it arrived, not parsed and written again. */
  body: string | Uint8Array;
  headers: Headers | Record<string, string | string[] | undefined>;
  secret: string;
  /** How far its time may be from now, which bounds a replay. Default 300. */
  toleranceSeconds?: number;
}

/** The event in a request to a webhook. Throws unless Torpor signed it with this secret, and lately. */
export async function verifyWebhook(request: WebhookRequest): Promise<TorporEvent> {
  const { body, headers, secret, toleranceSeconds = TOLERANCE_DEFAULT_SECONDS } = request;
  // A framework may have a `Headers` class of its own.
  const entries = Symbol.iterator in headers ? [...(headers as Headers)] : Object.entries(headers);
  const header = (name: string): string => `${entries.find(([key]) => key.toLowerCase() === name)?.[1] ?? ''}`;
  const keyText = SECRET.exec(secret)?.[1];
  if (!keyText) throw new TorporError('invalid_request', "A webhook's secret is whsec_ and then base64.");

  const timestamp = header('webhook-timestamp');
  if (!/^\d+$/.test(timestamp) || Math.abs(Date.now() / SECOND_MS - Number(timestamp)) > toleranceSeconds) {
    throw new TorporError('unauthorized', `The request has no timestamp within ${toleranceSeconds} s of now.`);
  }
  const bytes = typeof body === 'string' ? utf8(body) : body;
  const signed = new Uint8Array(concatBytes([utf8(`${header('webhook-id')}.${timestamp}.`), bytes]));
  const key = await crypto.subtle.importKey('raw', new Uint8Array(fromBase64(keyText)), HMAC, false, ['verify']);
  for (const word of header('webhook-signature').split(' ')) {
    const signature = SIGNATURE.exec(word)?.[1];
    if (signature && (await crypto.subtle.verify(HMAC, key, new Uint8Array(fromBase64(signature)), signed))) {
      return JSON.parse(utf8Decoder().decode(bytes));
    }
  }
  throw new TorporError('unauthorized', 'The request is not signed with this secret.');
}
