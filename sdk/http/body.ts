import { SECOND_MS } from '../../shared/units.ts';
import { type ApiError, apiError, ConnectionError, TorporError } from '../errors.ts';
import { allBytes, utf8Decoder } from './bytes.ts';
import { onAbort } from './wait.ts';

/** Streams send a heartbeat every 15 s at the latest, and a slow guest may take 2 minutes over a block. */
const SILENCE_MAX_MS = 150 * SECOND_MS;

/** An answer's bytes. Leaving the loop, or an abort, closes the connection. */
export async function* bytesIn(response: Response, signal?: AbortSignal): AsyncGenerator<Uint8Array> {
  const reader = response.body?.getReader();
  if (!reader) return;
  // Cancelling fails only on a stream that has failed, which `read` reports.
  const cancel = (): void => void reader.cancel().catch(() => {});
  const unlisten = onAbort(signal, cancel);
  try {
    for (;;) {
      let silent = false;
      const timer = setTimeout(() => {
        silent = true;
        cancel();
      }, SILENCE_MAX_MS);
      const next = await reader
        .read()
        .catch((cause: unknown) => new ConnectionError('The connection broke in the middle of the answer.', { cause }));
      clearTimeout(timer);
      signal?.throwIfAborted();
      if (next instanceof Error) throw next;
      if (silent) throw new ConnectionError(`The server sent nothing for ${SILENCE_MAX_MS / SECOND_MS} s.`);
      if (next.done) return;
      yield next.value;
    }
  } finally {
    unlisten();
    cancel();
  }
}

export async function textIn(response: Response, signal?: AbortSignal): Promise<string> {
  return utf8Decoder().decode(await allBytes(bytesIn(response, signal)));
}

const foreignAnswer = ({ url }: Response): TorporError =>
  new TorporError('unknown', `The answer from ${url} is not Torpor's. Check the URL.`);

function frameOf<Frame>(line: string, response: Response): Frame {
  try {
    return JSON.parse(line);
  } catch {
    throw foreignAnswer(response);
  }
}

/** The frames of an NDJSON answer. A last line that was cut short is left out. */
export async function* framesIn<Frame>(response: Response, signal?: AbortSignal): AsyncGenerator<Frame> {
  const decoder = utf8Decoder();
  let partial = '';
  for await (const bytes of bytesIn(response, signal)) {
    const lines = (partial + decoder.decode(bytes, { stream: true })).split('\n');
    partial = lines.pop() ?? '';
    for (const line of lines) {
      signal?.throwIfAborted();
      if (line.trim()) yield frameOf<Frame>(line, response);
    }
  }
}

function dataOf(text: string): unknown {
  try {
    return JSON.parse(text).data;
  } catch {
    // The body is not JSON. It may be a proxy's error page.
    return undefined;
  }
}

export function errorFrom(status: number, text: string, headers: Headers): ApiError {
  const data = dataOf(text);
  return apiError(status, typeof data === 'object' ? { ...data } : {}, headers);
}

export async function errorIn(response: Response, signal?: AbortSignal): Promise<ApiError> {
  return errorFrom(response.status, await textIn(response, signal), response.headers);
}

export async function dataIn<T>(response: Response, signal?: AbortSignal): Promise<T> {
  const data = dataOf(await textIn(response, signal));
  if (data !== undefined) return data as T;
  throw foreignAnswer(response);
}
