// A ticket lets the API call one sandbox on its host for a short time. Hosts hold the public key alone.
import {
  createHash,
  createPrivateKey,
  createPublicKey,
  generateKeyPairSync,
  type KeyObject,
  sign,
  verify,
} from 'node:crypto';
import { CLOCK_SKEW_MAX_MS, TICKET_TTL_MS } from './limits.ts';

export interface Ticket {
  sandbox_id: string;
  owner_epoch: number;
  /** From `digestOf`. It binds the ticket to one request body. */
  digest?: string;
}

const VERSION = 'v1';

/** An Ed25519 pair, each half as base64 DER. */
export function newTicketKeys(): { privateKey: string; publicKey: string } {
  const { privateKey, publicKey } = generateKeyPairSync('ed25519');
  return {
    privateKey: privateKey.export({ type: 'pkcs8', format: 'der' }).toString('base64'),
    publicKey: publicKey.export({ type: 'spki', format: 'der' }).toString('base64'),
  };
}

export function signingKey(base64: string): KeyObject {
  return createPrivateKey({ key: Buffer.from(base64, 'base64'), type: 'pkcs8', format: 'der' });
}

export function checkingKey(base64: string): KeyObject {
  return createPublicKey({ key: Buffer.from(base64, 'base64'), type: 'spki', format: 'der' });
}

export const digestOf = (body: string): string => createHash('sha256').update(body).digest('base64url');

export function mintTicket(key: KeyObject, ticket: Ticket, now: number = Date.now()): string {
  const { sandbox_id, owner_epoch, digest } = ticket;
  const claims = [VERSION, sandbox_id, owner_epoch, now + TICKET_TTL_MS, digest ?? []].flat().join('.');
  return `${claims}.${sign(null, Buffer.from(claims), key).toString('base64url')}`;
}

/** What a ticket allows, or `undefined` if it is forged, malformed or out of date. */
export function checkTicket(key: KeyObject, text: string, now: number = Date.now()): Ticket | undefined {
  const cut = text.lastIndexOf('.');
  const claims = text.slice(0, cut);
  if (!verify(null, Buffer.from(claims), key, Buffer.from(text.slice(cut + 1), 'base64url'))) return undefined;
  const [version, sandbox_id, epoch, expiresAt, digest] = claims.split('.');
  if (version !== VERSION || !sandbox_id || !(now < Number(expiresAt) + CLOCK_SKEW_MAX_MS)) return undefined;
  return { sandbox_id, owner_epoch: Number(epoch), digest };
}
