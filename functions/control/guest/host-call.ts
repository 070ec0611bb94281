import { Agent, type ClientRequest, type IncomingMessage, request } from 'node:http';
import { pipeline } from 'node:stream/promises';
import { TorporError } from '../../../shared/errors.ts';
import { HEARTBEAT_EVERY_MS } from '../../../shared/limits.ts';
import { getHost } from '../../../shared/store/hosts.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import type { Owner } from '../../../shared/store/sandbox-state.ts';
import { mintTicket } from '../../../shared/tickets.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { ACTOR_HEADER, CLIENT_HEADER, NOT_RUNNING_HEADER, TICKET_HEADER } from '../../../shared/wire/guest-routes.ts';
import type { Caller } from '../caller.ts';

export interface HostRequest {
  method: string;
  /** With its query string. */
  path: string;
  json?: unknown;
  headers?: Record<string, string>;
  /** Read only once the host has agreed to take it, so a refused call can be made again. */
  upload?: () => AsyncIterable<Uint8Array>;
}

const CONNECT_TIMEOUT_MS = scaled(5 * SECOND_MS);
/** Idle connections are dropped well before a host would drop them. Probes notice a host that vanished. */
const agent = new Agent({ keepAlive: true, keepAliveMsecs: 10 * SECOND_MS, timeout: 30 * SECOND_MS });

/** What lets a call through to one sandbox on its host, and says whose it is. */
export function hostHeaders(caller: Caller, { id, owner_epoch }: SandboxItem): Record<string, string> {
  return {
    [TICKET_HEADER]: mintTicket(caller.ticketKey, { sandbox_id: id, owner_epoch }),
    [ACTOR_HEADER]: caller.actor.id,
    'x-request-id': caller.requestId,
    ...(caller.clientId && { [CLIENT_HEADER]: caller.clientId }),
  };
}

/** A call may rightly be silent for hours, and a hung agent's kernel keeps the connection up. Its lease tells them apart. */
function endWithLease({ table }: Caller, hostId: string, outgoing: ClientRequest): void {
  const look = async (): Promise<void> => {
    const host = await getHost(table, hostId);
    if (host?.status === 'dead') outgoing.destroy(new Error('The host lost its lease.'));
  };
  // A look that fails is made up for by the next.
  const timer = setInterval(() => look().catch(() => {}), 2 * HEARTBEAT_EVERY_MS);
  outgoing.once('close', () => clearInterval(timer));
}

/** Passes a call to a sandbox's host. Gives `undefined` if the host did nothing: it is away, or not running it. */
export function callHost(
  caller: Caller,
  item: SandboxItem & { owner: Owner },
  { method, path, json, upload, headers: given }: HostRequest,
): Promise<IncomingMessage | undefined> {
  return new Promise((resolve, reject) => {
    const headers = {
      ...given,
      ...hostHeaders(caller, item),
      ...(upload ? { expect: '100-continue' } : { 'content-type': 'application/json' }),
    };
    const outgoing = request(`${item.owner.url}${path}`, { method, headers, agent, signal: caller.signal });

    endWithLease(caller, item.owner.host_id, outgoing);

    let connected = false;
    const timer = setTimeout(() => outgoing.destroy(new Error('connect timed out')), CONNECT_TIMEOUT_MS);
    const onConnect = (): void => {
      connected = true;
      clearTimeout(timer);
    };
    outgoing.on('socket', (socket) => (socket.connecting ? socket.once('connect', onConnect) : onConnect()));

    outgoing.on('error', (cause) => {
      clearTimeout(timer);
      if (!connected) return resolve(undefined);
      const message = `The connection to host ${item.owner.host_id} broke. The call may or may not have happened.`;
      reject(new TorporError('host_unreachable', message, {}, { cause }));
    });
    outgoing.on('response', (response) => {
      // An answer can come before the whole upload has gone, and then the rest is not wanted.
      response.once('close', () => outgoing.writableFinished || outgoing.destroy());
      if (!response.headers[NOT_RUNNING_HEADER]) return resolve(response);
      response.resume();
      resolve(undefined);
    });

    if (!upload) return void outgoing.end(json === undefined ? undefined : JSON.stringify(json));
    outgoing.once('continue', () => {
      const guarded = async function* (): AsyncGenerator<Uint8Array> {
        try {
          yield* upload();
        } catch (error) {
          // The client's fault, such as too many bytes, is the answer. The broken connection only follows from it.
          reject(error);
          throw error;
        }
      };
      // A failure on the host's side arrives as an answer or as the `error` event.
      pipeline(guarded, outgoing).catch(() => outgoing.destroy());
    });
  });
}
