import type { Context } from 'hono';
import { Breaker } from '../../../shared/aws/outage.ts';
import { invalid, TorporError } from '../../../shared/errors.ts';
import { clientGone } from '../../../shared/http/input.ts';
import { aside } from '../../../shared/request.ts';
import { admitRequest } from '../../control/billing/admission.ts';
import type { Actor, Caller, ControlServices } from '../../control/caller.ts';
import { authenticateToken } from '../../control/network/tokens.ts';
import { hashOf } from '../../control/secret-hash.ts';
import { authenticate } from '../../control/store/accounts.ts';
import type { ApiEnv } from './context.ts';
import { whileValid } from './revocation/cut.ts';
import { type Credential, RevocationWatch } from './revocation/watch.ts';

/** The first one present is used, as CreateOS does. `Authorization: Bearer` comes after them. */
const KEY_HEADERS = ['x-auth-token', 'x-access-token', 'x-api-key', 'x-agent-token'];
const CLIENT_ID_MAX_CHARS = 128;

export function credentialOf(c: Context): string | undefined {
  return (
    KEY_HEADERS.map((name) => c.req.header(name)).find(Boolean) ??
    /^Bearer +(\S+)$/i.exec(c.req.header('authorization') ?? '')?.[1] ??
    // A browser cannot set headers on a WebSocket.
    (c.req.path.endsWith('/shell-ws') ? c.req.query('token') : undefined)
  );
}

function unauthorized(auth: string): TorporError {
  return new TorporError('unauthorized', auth, { auth });
}

async function identify(
  services: ControlServices,
  c: Context<ApiEnv>,
): Promise<{ caller: Caller; credential: Credential }> {
  const secret = credentialOf(c);
  if (!secret) throw unauthorized('Send an API key in the X-Api-Key header.');
  const { table } = services;
  const findActor = async (): Promise<Actor | undefined> => {
    const key = await authenticate(table, secret);
    if (!key) return authenticateToken(table, secret);
    return { kind: 'key', id: key.id, account_id: key.account_id, operator: key.operator };
  };
  const actor = await findActor();
  if (!actor) throw unauthorized('The API key is unknown or revoked.');
  const clientId = c.req.header('x-client-id');
  if (clientId && clientId.length > CLIENT_ID_MAX_CHARS) {
    throw invalid('X-Client-Id', `may have at most ${CLIENT_ID_MAX_CHARS} characters`);
  }
  return {
    caller: { ...services, actor, requestId: c.var.requestId, clientId, signal: clientGone(c) },
    credential: {
      id: hashOf(secret),
      kind: actor.kind === 'token' ? 'sandbox token' : 'API key',
      isValid: async () => (await findActor()) !== undefined,
    },
  };
}

/**
 * Runs a front's handler for the request's caller, if `authorize` does not throw and the account is within its rate.
 * The call is cut if its credential is revoked.
 */
export type Authenticated = (
  c: Context<ApiEnv>,
  authorize: (caller: Caller) => void,
  handler: (caller: Caller) => Promise<Response>,
) => Promise<Response>;

export function authenticator(services: ControlServices): Authenticated {
  // While the table is away, requests are turned back at their first read.
  const breaker = new Breaker();
  const revocations = new RevocationWatch();
  return async (c, authorize, handler) => {
    const identity = await breaker.run(() => identify(services, c));
    return whileValid(revocations, { c, ...identity }, async (caller) => {
      authorize(caller);
      await aside(() => admitRequest(caller));
      return handler(caller);
    });
  };
}
