// Keeps a page's data up to date by polling, which works the same through a gateway as at the edge.
import { useEffect, useState } from 'preact/hooks';
import { SECOND_MS } from '../shared/units.ts';

const EVERY_MS = 2 * SECOND_MS;
const AFTER_FAILURE_MS = 5 * SECOND_MS;
/** A slow request is polled less often, so that an open page keeps the API busy for only a small share of the time. */
const PAUSE_FACTOR = 3;
const PAUSE_MAX_MS = 30 * SECOND_MS;

const pollers = new Set<() => void>();

/** Reloads all data on the page at once. */
export function refresh(): void {
  for (const poll of pollers) poll();
}
document.addEventListener('visibilitychange', refresh);

export interface Live<T> {
  /** The newest answer. It is kept while later requests fail. */
  value?: T;
  error?: unknown;
}

/** `subject` identifies what `load` fetches: when it changes, the old value is dropped. A hidden tab does not poll. */
export function useLive<T>(subject: string, load: (signal: AbortSignal) => Promise<T>, everyMs = EVERY_MS): Live<T> {
  const [state, setState] = useState<Live<T> & { subject?: string }>({});
  useEffect(() => {
    const left = new AbortController();
    let timer: number | undefined;
    let busy = false;
    let outdated = false;
    const poll = async (): Promise<void> => {
      clearTimeout(timer);
      outdated = busy;
      if (busy || document.hidden) return;
      busy = true;
      const began = performance.now();
      const answer: Live<T> = await load(left.signal).then(
        (value) => ({ value, error: undefined }),
        (error) => ({ error }),
      );
      busy = false;
      if (left.signal.aborted) return;
      setState((old) => ({ ...(old.subject === subject && old), ...answer, subject }));
      const pauseMs = Math.max(everyMs, Math.min(PAUSE_MAX_MS, PAUSE_FACTOR * (performance.now() - began)));
      timer = window.setTimeout(poll, outdated ? 0 : answer.error ? AFTER_FAILURE_MS : pauseMs);
    };
    pollers.add(poll);
    void poll();
    return () => {
      left.abort();
      pollers.delete(poll);
      clearTimeout(timer);
    };
  }, [subject]);
  return state.subject === subject ? state : {};
}
