import type { Socket } from 'node:net';
import { pipeline } from 'node:stream/promises';
import { createWebSocketStream, WebSocketServer } from 'ws';
import type { Upgrade } from '../../../shared/http/upgrade.ts';
import { abort, whenClosed } from '../../../shared/network/splice.ts';
import { KIB } from '../../../shared/units.ts';

const MESSAGE_MAX_BYTES = 64 * KIB;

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
