import { MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import { TorporError } from '../errors.ts';

/** How long the SDK waits for work that the server has accepted, such as the upload of a large pause. */
const SETTLE_MAX_MS = 30 * MINUTE_MS;
const POLL_FIRST_MS = 50;
const POLL_MAX_MS = 2 * SECOND_MS;

/** Node warns of a leak at a signal's eleventh listener, and one signal may well serve a hundred forks. */
const listenersOf = new WeakMap<AbortSignal, Set<() => void>>();

function notifyListeners(this: AbortSignal): void {
  for (const listener of listenersOf.get(this) ?? []) listener();
  listenersOf.delete(this);
}

/** Calls `listener` on an abort, even one that has happened. Gives the function that stops listening. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (signal?.aborted) listener();
  if (!signal || signal.aborted) return () => {};
  const listeners = listenersOf.get(signal) ?? new Set();
  if (listeners.size === 0) signal.addEventListener('abort', notifyListeners, { once: true });
  listenersOf.set(signal, listeners.add(listener));
  return () => {
    if (listeners.delete(listener) && listeners.size === 0) signal.removeEventListener('abort', notifyListeners);
  };
}

/** Stops waiting on an abort. The work itself goes on, unless it watches the signal too. */
export function unlessAborted<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const unlisten = onAbort(signal, () => reject(signal?.reason));
    work.finally(unlisten).then(resolve, reject);
  });
}

export function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => {
      unlisten();
      resolve();
    }, ms);
    const unlisten = onAbort(signal, () => {
      clearTimeout(timer);
      reject(signal?.reason);
    });
  });
}

/** Calls `poll` at growing intervals until it gives a value. */
export async function until<T>(
  what: string,
  poll: () => Promise<T | undefined>,
  { signal, timeoutMs = SETTLE_MAX_MS }: { signal?: AbortSignal; timeoutMs?: number },
  rest: typeof sleep = sleep,
): Promise<T> {
  const startedAt = performance.now();
  for (;;) {
    const value = await poll();
    if (value !== undefined) return value;
    const waitedMs = performance.now() - startedAt;
    if (waitedMs >= timeoutMs) throw new TorporError('timeout', `Gave up waiting for ${what} after ${timeoutMs} ms.`);
    await rest(Math.min(POLL_FIRST_MS + waitedMs / 5, POLL_MAX_MS, timeoutMs - waitedMs), signal);
  }
}
