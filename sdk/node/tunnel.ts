import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import { ConnectionError } from '../errors.ts';
import { errorFrom } from '../http/body.ts';
import { onAbort } from '../http/wait.ts';
import type { Forwarding, ForwardOptions } from '../types.ts';

/** The call is held while its sandbox wakes. */
const OPEN_WAIT_MS = 2 * MINUTE_MS;
/** A tunnel may be silent for ever, so probes are what notice a peer that vanished. */
const PROBE_AFTER_MS = 30 * SECOND_MS;

/** A connection of plain bytes, which each side may close half of. */
export function openTunnel(
  { url, apiKey, clientId }: { url: string; apiKey: string; clientId?: string },
  signal?: AbortSignal,
): Promise<Socket> {
  return new Promise((resolve, reject) => {
    const headers = {
      'X-Api-Key': apiKey,
      ...(clientId && { 'X-Client-Id': clientId }),
      Connection: 'Upgrade',
      Upgrade: 'tcp-tunnel',
    };
    const options = { method: 'POST', headers, agent: false, timeout: OPEN_WAIT_MS };
    const request = (/^https:/i.test(url) ? https : http).request(url, options);
    request.on('error', (cause) =>
      reject(signal?.aborted ? signal.reason : new ConnectionError(`No tunnel opened: ${cause.message}.`, { cause })),
    );
    request.once('timeout', () => request.destroy(new Error(`no answer in ${OPEN_WAIT_MS} ms`)));
    const unlisten = onAbort(signal, () => request.destroy(new Error('aborted')));
    request.once('close', unlisten);
    request.once('response', (refusal) => {
      const answered = new Headers({ 'x-request-id': `${refusal.headers['x-request-id'] ?? ''}` });
      text(refusal).then((body) => reject(errorFrom(refusal.statusCode ?? 0, body, answered)), reject);
    });
    request.once('upgrade', (_answer, socket: Socket, head) => {
      socket.setTimeout(0).setNoDelay(true).setKeepAlive(true, PROBE_AFTER_MS).unshift(head);
      socket.allowHalfOpen = true;
      resolve(socket);
    });
    request.end();
  });
}

/** Listens on a local port, and gives each connection a tunnel of its own. */
export async function forward(
  open: (signal: AbortSignal) => Promise<Socket>,
  { localPort = 0, address = '127.0.0.1', onError, signal }: ForwardOptions,
): Promise<Forwarding> {
  signal?.throwIfAborted();
  const clients = new Set<Socket>();
  const server = createServer({ allowHalfOpen: true, noDelay: true }, async (client) => {
    const gone = new AbortController();
    clients.add(client);
    // A failure closes the socket, which is dealt with.
    client.on('error', () => {});
    client.once('close', () => {
      clients.delete(client);
      gone.abort();
    });
    try {
      const tunnel = await open(gone.signal);
      // A reset keeps the client from taking half an answer for the whole.
      tunnel.on('error', () =>
        client.destroyed || client.writableEnded ? client.destroy() : client.resetAndDestroy(),
      );
      onAbort(gone.signal, () => (client.readableEnded && tunnel.readableEnded ? tunnel.end() : tunnel.destroy()));
      client.pipe(tunnel).pipe(client);
    } catch (error) {
      if (!gone.signal.aborted) onError?.(error as Error);
      client.destroy();
    }
  });
  await once(server.listen(localPort, address), 'listening');
  const closed = once(server, 'close');
  const close = async (): Promise<void> => {
    server.close();
    for (const client of clients) client.destroy();
    await closed;
  };
  const { port } = server.address() as AddressInfo;
  server.once('close', onAbort(signal, close));
  return { address, port, close, [Symbol.asyncDispose]: close };
}
