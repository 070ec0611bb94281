// Ends a call when its credential is revoked, whatever its route does. An answer that has not begun becomes a 401, a
// stream of frames gets a last one that says why, and any other connection is reset.
import { setMaxListeners } from 'node:events';
import type { ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { HttpBindings } from '@hono/node-server';
import type { Context } from 'hono';
import { messageOf } from '../../../../shared/errors.ts';
import { bodyFrom, NDJSON, ndjsonLines } from '../../../../shared/http/answers.ts';
import { closeAfterAnswer } from '../../../../shared/http/input.ts';
import type { Upgrade } from '../../../../shared/http/upgrade.ts';
import { abort, whenClosed } from '../../../../shared/network/splice.ts';
import type { Caller } from '../../../control/caller.ts';
import { type Credential, LAST_WORD_MS, type RevocationWatch } from './watch.ts';

/** The edge has a request and its response, or an upgrade. Lambda has none of them. */
type Connection = Partial<HttpBindings> & { upgrade?: Upgrade };

function whenAborted(signal: AbortSignal, listener: () => void): void {
  if (signal.aborted) listener();
  else signal.addEventListener('abort', listener);
}

/** What `work` gives, or the signal's reason as soon as it aborts. */
function unlessAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const giveUp = (): void => reject(signal.reason);
    whenAborted(signal, giveUp);
    work.finally(() => signal.removeEventListener('abort', giveUp)).then(resolve, reject);
  });
}

function lastFrame(c: Context, answer: Response, reason: unknown): object {
  const frame = { error: messageOf(reason), process_id: answer.headers.get('x-process-id') ?? undefined };
  return c.req.path.endsWith('/exec') ? { ...frame, exit_code: -1 } : { type: 'error', ...frame };
}

/** The answer, with a body that stops at the revocation. Every chunk of NDJSON is whole lines, so a last one can follow. */
function untilRevoked(c: Context, answer: Response, revoked: AbortSignal, onEnd?: () => void): Response {
  const reader = (answer.body as ReadableStream<Uint8Array>).getReader();
  async function* chunks(): AsyncGenerator<Uint8Array> {
    try {
      for (;;) {
        const next = await unlessAborted(reader.read(), revoked);
        if (next.done) return;
        yield next.value;
      }
    } catch (error) {
      if (!revoked.aborted || answer.headers.get('content-type') !== NDJSON) throw error;
      yield ndjsonLines([lastFrame(c, answer, revoked.reason)]);
    } finally {
      onEnd?.();
      // It fails only if the body has failed, which has been passed on.
      reader.cancel().catch(() => {});
    }
  }
  return new Response(bodyFrom(chunks()), answer);
}

/** Leaves time for the 401 or the last frame. The reset is for a client that has stopped reading. */
function closeSoon(c: Context, socket: Socket, response: ServerResponse | undefined): void {
  closeAfterAnswer(c);
  // Once an answer has ended, its connection may be carrying someone else's request.
  setTimeout(() => response?.writableFinished || abort(socket), LAST_WORD_MS).unref();
}

/** A response that is queued behind another never closes, so its connection is watched too. */
export function whenServed(socket: Socket, response: ServerResponse | undefined, listener: () => void): void {
  const served = (): void => {
    socket.off('close', served);
    response?.off('close', served);
    listener();
  };
  response?.once('close', served);
  whenClosed(socket, served);
}

/** Runs `respond`, and watches the credential until the last byte of the answer or the end of the upgraded connection. */
export async function whileValid(
  watch: RevocationWatch,
  { c, caller, credential }: { c: Context; caller: Caller; credential: Credential },
  respond: (caller: Caller) => Promise<Response>,
): Promise<Response> {
  const connection: Connection = c.env ?? {};
  const socket = (connection.incoming ?? connection.upgrade?.request)?.socket;
  const [revoked, ended] = [new AbortController(), new AbortController()];
  setMaxListeners(0, revoked.signal, ended.signal);
  // A download or a tunnel has no way to say why it ends. It is reset, and then ends as if its client had left.
  let isPlainBytes = false;
  const release = watch.add(credential, (reason) => {
    if (socket && isPlainBytes) return abort(socket);
    revoked.abort(reason);
    ended.abort(reason);
    if (socket) closeSoon(c, socket, connection.outgoing);
  });
  whenAborted(caller.signal, () => ended.abort(caller.signal.reason));

  // A handler may work on after its client has left, so nothing releases the watch before it returns.
  let isLambdaStream = false;
  try {
    const responding = respond({ ...caller, signal: ended.signal, revoked: revoked.signal });
    const answer = await unlessAborted(responding, revoked.signal);
    const type = answer.headers.get('content-type');
    isPlainBytes = type !== NDJSON;
    if (socket) return type === NDJSON ? untilRevoked(c, answer, revoked.signal) : answer;
    isLambdaStream = answer.body !== null && !type?.startsWith('application/json');
    return isLambdaStream ? untilRevoked(c, answer, revoked.signal, release) : answer;
  } finally {
    if (socket) whenServed(socket, connection.outgoing, release);
    else if (isLambdaStream) whenAborted(caller.signal, release);
    else release();
  }
}
