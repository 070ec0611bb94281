import { once } from 'node:events';
import { type IncomingMessage, request } from 'node:http';
import { KIB } from '../../../shared/units.ts';
import { REQUEST_TIMEOUT_MS } from '../backend.ts';
import { connectToVmm } from '../control-socket.ts';
import type { Jail } from '../jail.ts';

const MAX_ANSWER_CHARS = 16 * KIB;

/** One call to Firecracker's HTTP API, on a connection of its own. */
export async function callApi(
  jail: Jail,
  method: 'PUT' | 'PATCH',
  path: string,
  body: object,
  timeoutMs = REQUEST_TIMEOUT_MS,
): Promise<void> {
  const socket = await connectToVmm(jail);
  const expire = (): unknown => socket.destroy(new Error(`Firecracker did not answer ${path} in ${timeoutMs} ms.`));
  const timer = setTimeout(expire, timeoutMs);
  try {
    const call = request({ method, path, createConnection: () => socket });
    // Later failures reach the loop over the answer.
    call.on('error', () => {});
    call.setHeader('content-type', 'application/json').end(JSON.stringify(body));
    const [answer] = (await once(call, 'response')) as [IncomingMessage];
    if (answer.statusCode === 204) return;
    let text = '';
    for await (const piece of answer.setEncoding('utf8')) {
      text += piece;
      if (text.length > MAX_ANSWER_CHARS) break;
    }
    throw new Error(`Firecracker refused ${method} ${path}: ${/"fault_message": ?"(.*)"/.exec(text)?.[1] ?? text}`);
  } finally {
    clearTimeout(timer);
    socket.destroy();
  }
}
