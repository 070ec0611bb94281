import { createHash } from 'node:crypto';
import { backoffMs, sleep } from '../../shared/async.ts';
import type { WakeRequest } from '../../shared/protocols/guest/messages.ts';
import { type SandboxItem, startPointOf } from '../../shared/store/sandbox-item.ts';
import { scaled } from '../../shared/timeouts.ts';
import { MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import type { Guest } from '../guest/guest.ts';

const RETRY_FIRST_MS = 50;
const RETRY_MAX_MS = 5 * SECOND_MS;
/** How long a start waits for the guest agent before the guest runs on without it. A busy host needs most of this. */
const AGENT_WAIT_MS = scaled(45 * SECOND_MS);
/** The same if the agent did not answer before the guest was saved either. It is enough for one that was restarting. */
const SILENT_AGENT_WAIT_MS = scaled(10 * SECOND_MS);
/** How much longer it waits for a guest whose reads are stuck, before the start fails. */
const STUCK_READS_WAIT_MS = scaled(MINUTE_MS);

function identityOf({ id, name, forked_from }: SandboxItem): WakeRequest['identity'] {
  return {
    sandboxId: id,
    forkedFrom: forked_from,
    hostname: name,
    machineId: createHash('sha256').update(id).digest('hex').slice(0, 32),
  };
}

/**
 * Wakes the agent of a guest that has just started to run. The guest may have killed, stopped or cut off its agent before
 * it was saved, so the call is repeated until it is answered or cancelled.
 */
export class WakeCall {
  answered = false;
  readonly #cancelled = new AbortController();
  readonly #ended: Promise<void>;
  readonly #waitMs: number;
  #onLateAnswer: (() => void) | undefined;

  constructor(guest: Guest, item: SandboxItem) {
    const wasSilent = item.agent_silent || (item.frozen ?? startPointOf(item))?.unsynced;
    this.#waitMs = wasSilent ? SILENT_AGENT_WAIT_MS : AGENT_WAIT_MS;
    this.#ended = this.#repeat(guest, { identity: identityOf(item) });
  }

  /**
   * Whatever a guest has done to its agent, it gets to run, so this throws only for a problem of the host's storage, or
   * with the reason of a cancellation. `onLateAnswer` is called if the answer comes after the wait.
   */
  async wait(storageStats: () => Promise<{ problem?: string }>, onLateAnswer: () => void): Promise<void> {
    if (await this.#answeredWithin(this.#waitMs)) return;
    const { problem } = await storageStats();
    if (!(await this.#answeredWithin(problem ? STUCK_READS_WAIT_MS : 0)) && problem) throw new Error(problem);
    this.#onLateAnswer = onLateAnswer;
  }

  async #answeredWithin(timeoutMs: number): Promise<boolean> {
    const waited = new AbortController();
    await Promise.race([this.#ended, sleep(timeoutMs, waited.signal)]).finally(() => waited.abort());
    this.#cancelled.signal.throwIfAborted();
    return this.answered;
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
