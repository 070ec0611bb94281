// A credential is checked again for as long as anything that was opened with it is open. Each process reads the table
// for itself, so it does not matter which of them stored the revocation.
import assert from 'node:assert';
import { TorporError } from '../../../../shared/errors.ts';
import { log } from '../../../../shared/log.ts';
import { MINUTE_MS, SECOND_MS } from '../../../../shared/units.ts';

export interface Credential {
  /** The same for all calls that are made with it, and not secret. */
  id: string;
  /** What the user is told has been revoked, such as "API key". */
  kind: string;
  /** Reads the table. */
  isValid(): Promise<boolean>;
}

const CHECK_EVERY_MS = 2 * SECOND_MS;
/** A call this young is left alone, so that short calls cost no read and one that revokes its own key is answered. */
const YOUNG_MS = SECOND_MS;
/**
 * Cutting an exec kills its command, and nothing can be revoked while the table is away, so an outage cuts nothing at
 * first. The limit is for a process that alone cannot reach the table.
 */
const UNCHECKED_MAX_MS = 5 * MINUTE_MS;
/** How long a client has to take the message that says why its call ends. */
export const LAST_WORD_MS = 500;
// The manual promises 5 s. The rest is for the read.
assert(YOUNG_MS + CHECK_EVERY_MS + LAST_WORD_MS <= 3.5 * SECOND_MS);

/** One read that hangs does not delay the next, and an outage does not pile them up. */
const READS_IN_FLIGHT_MAX = 2;

interface OpenCall {
  /** When the credential was last known to be valid. */
  checkedAt: number;
  cut(reason: TorporError): void;
}

interface Watched {
  credential: Credential;
  calls: Set<OpenCall>;
  readsInFlight: number;
  timer: NodeJS.Timeout;
}

/** Makes one read per credential and interval, however many calls are open with it. */
export class RevocationWatch {
  readonly #watched = new Map<string, Watched>();

  /** For a call that was admitted just now. `cut` is called at most once, and never after the returned function. */
  add(credential: Credential, cut: OpenCall['cut']): () => void {
    const watched = this.#watched.get(credential.id) ?? this.#start(credential);
    const call = { checkedAt: performance.now(), cut };
    watched.calls.add(call);
    return () => void this.#remove(watched, call);
  }

  #start(credential: Credential): Watched {
    const timer = setInterval(() => this.#check(watched), CHECK_EVERY_MS).unref();
    const watched: Watched = { credential, calls: new Set(), readsInFlight: 0, timer };
    this.#watched.set(credential.id, watched);
    return watched;
  }

  #remove(watched: Watched, call: OpenCall): boolean {
    if (!watched.calls.delete(call)) return false;
    if (watched.calls.size === 0) {
      clearInterval(watched.timer);
      this.#watched.delete(watched.credential.id);
    }
    return true;
  }

  #cut(watched: Watched, calls: OpenCall[], reason: TorporError): void {
    for (const call of calls) if (this.#remove(watched, call)) call.cut(reason);
  }

  async #check(watched: Watched): Promise<void> {
    const { kind } = watched.credential;
    const now = performance.now();
    const uncheckedFor = (ms: number): OpenCall[] => [...watched.calls].filter((call) => now - call.checkedAt >= ms);

    const overdue = uncheckedFor(UNCHECKED_MAX_MS);
    if (overdue.length > 0) {
      log.warn('cut calls whose credential could not be checked', { calls: overdue.length });
      const message = `The table has been away for too long to tell whether the ${kind} is valid, so the call was cut.`;
      this.#cut(watched, overdue, new TorporError('outcome_unknown', message));
    }

    // They are chosen before the read, because its result says nothing of a call that is admitted later.
    const due = uncheckedFor(YOUNG_MS);
    if (due.length === 0 || watched.readsInFlight >= READS_IN_FLIGHT_MAX) return;
    watched.readsInFlight++;
    // The next check makes up for one that fails.
    const isValid = await watched.credential.isValid().catch(() => undefined);
    watched.readsInFlight--;
    if (isValid) for (const call of due) call.checkedAt = Math.max(call.checkedAt, now);
    if (isValid === false) {
      const auth = `The ${kind} was revoked while this call was open. What the call had done by then stays done.`;
      this.#cut(watched, due, new TorporError('unauthorized', auth, { auth }));
    }
  }
}
