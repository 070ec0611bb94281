import type { IncomingMessage } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { bodyFrom, NDJSON, ndjsonLines } from '../../../../shared/http/answers.ts';
import { checkDeclaredLength, requestBody } from '../../../../shared/http/input.ts';
import type { Route } from '../../../../shared/http/route.ts';
import { UPLOAD_MAX_BYTES } from '../../../../shared/wire/files.ts';
import { GUEST_ROUTES } from '../../../../shared/wire/guest-routes.ts';
import { reachGuest } from '../../../control/guest/reach-guest.ts';
import type { AddRoute } from '../../http/context.ts';
import { callOnce } from '../../http/idempotency/guest-calls.ts';

const PASSED_HEADERS = [
  'content-type',
  'content-length',
  'transfer-encoding',
  'cache-control',
  'retry-after',
  'x-file-mode',
  'x-process-id',
];
const NEWLINE = 0x0a;

/** Passes on whole lines only, and adds the last frame if the host could not. */
async function* withLastFrame(response: IncomingMessage, lastFrame: object): AsyncGenerator<Buffer> {
  let partial: Buffer = Buffer.alloc(0);
  try {
    for await (const chunk of response) {
      const bytes = Buffer.concat([partial, chunk]);
      const end = bytes.lastIndexOf(NEWLINE) + 1;
      partial = bytes.subarray(end);
      if (end > 0) yield bytes.subarray(0, end);
    }
  } catch {
    yield ndjsonLines([lastFrame]);
  }
}

export async function relay(route: Route, response: IncomingMessage): Promise<Response> {
  const headers = new Headers();
  for (const name of PASSED_HEADERS) {
    const value = response.headers[name];
    if (typeof value === 'string') headers.set(name, value);
  }
  const init = { status: response.statusCode, headers };
  const type = headers.get('content-type');
  if (type?.startsWith('application/json')) {
    headers.delete('transfer-encoding');
    return new Response(await buffer(response), init);
  }
  if (type !== NDJSON) return new Response(bodyFrom(response), init);
  const broke = { error: 'The connection to the host broke.', process_id: headers.get('x-process-id') };
  const lastFrame = route === GUEST_ROUTES.exec ? { ...broke, exit_code: -1 } : { type: 'error', ...broke };
  return new Response(bodyFrom(withLastFrame(response, lastFrame)), init);
}

export function guestRoutes(add: AddRoute): void {
  for (const route of Object.values<Route>(GUEST_ROUTES)) {
    add(route, async ({ caller, c, param, body }) => {
      if (route.upload) checkDeclaredLength(c, UPLOAD_MAX_BYTES);
      const path = route.path.replace(/:(\w+)/g, (_match, name: string) => encodeURIComponent(param(name)));
      const request = {
        method: route.method,
        path: `${path}${new URL(c.req.url).search}`,
        json: body,
        upload: route.upload && (() => requestBody(c, UPLOAD_MAX_BYTES)),
      };
      const [{ attempt }, sandboxId] = [caller, param('id')];
      if (!attempt) return relay(route, await reachGuest(caller, sandboxId, request));
      return callOnce({ caller, attempt, route, sandboxId, request, relay: (answer) => relay(route, answer) });
    });
  }
}
