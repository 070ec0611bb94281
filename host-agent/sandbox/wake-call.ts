import { backoffMs, sleep } from '../../shared/async.ts';
import type { WakeRequest } from '../../shared/protocols/guest/messages.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Guest } from '../guest/guest.ts';

const RETRY_FIRST_MS = 50;
const RETRY_MAX_MS = 5 * SECOND_MS;

/**
 * Wakes the agent of a guest that has just started to run. The guest may have killed, stopped or cut off its agent before
 * it was saved, so the call is repeated until it is answered or cancelled.
 */
export class WakeCall {
  answered = false;
  readonly #cancelled = new AbortController();
  readonly #ended: Promise<void>;
  #onLateAnswer: (() => void) | undefined;

  constructor(guest: Guest, request: WakeRequest) {
    this.#ended = this.#repeat(guest, request);
  }

  /** Waits for the answer for at most `timeoutMs`. Throws the reason of a cancellation. */
  async wait(timeoutMs: number): Promise<boolean> {
    const waited = new AbortController();
    await Promise.race([this.#ended, sleep(timeoutMs, waited.signal)]).finally(() => waited.abort());
    this.#cancelled.signal.throwIfAborted();
    return this.answered;
  }

  /** For a caller that has stopped waiting. */
  onLateAnswer(listener: () => void): void {
    this.#onLateAnswer = listener;
  }

  cancel(reason: Error): void {
    this.#cancelled.abort(reason);
  }

  async #repeat(guest: Guest, request: WakeRequest): Promise<void> {
    const { signal } = this.#cancelled;
    for (let failures = 0; !signal.aborted; failures++) {
      try {
        await guest.wake(request);
        this.answered = true;
        return this.#onLateAnswer?.();
      } catch {
        // Every failure has the same remedy. The sleep rejects only on a cancellation, which ends the loop.
        await sleep(backoffMs(failures, RETRY_FIRST_MS, RETRY_MAX_MS), signal).catch(() => {});
      }
    }
  }
}
