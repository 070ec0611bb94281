import type { Socket } from 'node:net';
import { pipeline } from 'node:stream/promises';
import { createWebSocketStream, WebSocketServer } from 'ws';
import { errorInRefusal, requestTunnel, type Upgrade } from '../../../shared/http/upgrade.ts';
import { HOLD_WAIT_MS } from '../../../shared/limits.ts';
import { abort, whenClosed } from '../../../shared/network/splice.ts';
import { KIB } from '../../../shared/units.ts';
import { NOT_RUNNING_HEADER } from '../../../shared/wire/guest-routes.ts';
import type { Caller } from '../../control/caller.ts';
import { hostHeaders } from '../../control/guest/host-call.ts';
import { whenRunning } from '../../control/guest/reach-guest.ts';

const MESSAGE_MAX_BYTES = 64 * KIB;

/** A connection from the sandbox's host, for one of `HOST_PATHS`. A sleeping sandbox is woken for it. */
export function openTunnel(caller: Caller, id: string, path: string): Promise<Socket> {
  return whenRunning(caller, id, async (item) => {
    const url = `${item.owner.url}/v1/sandboxes/${id}${path}`;
    // Nothing has been sent through it yet, so after a broken attempt another is safe.
    const answer = await requestTunnel(url, hostHeaders(caller, item), AbortSignal.timeout(HOLD_WAIT_MS)).catch(
      () => {},
    );
    if (!answer || 'socket' in answer) return answer?.socket;
    const error = await errorInRefusal(answer.refusal);
    if (answer.refusal.headers[NOT_RUNNING_HEADER] || error.details.status === 'pausing') return undefined;
    throw error;
  });
}

const webSockets = new WebSocketServer({ noServer: true, clientTracking: false, maxPayload: MESSAGE_MAX_BYTES });

async function* inMessages(output: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  for await (const chunk of output) {
    for (let at = 0; at < chunk.length; at += MESSAGE_MAX_BYTES) yield chunk.subarray(at, at + MESSAGE_MAX_BYTES);
  }
}

/** Carries a tunnel's bytes as binary messages. */
export function joinWebSocket(upgrade: Upgrade, tunnel: Socket): void {
  const client = upgrade.take();
  whenClosed(client, () => abort(tunnel));
  webSockets.handleUpgrade(upgrade.request, client, Buffer.alloc(0), (webSocket) => {
    const messages = createWebSocketStream(webSocket).on('error', () => client.destroy());
    messages.pipe(tunnel);
    pipeline(inMessages(tunnel), messages, { end: false }).then(
      () => webSocket.close(1000),
      () => client.destroy(),
    );
  });
}
