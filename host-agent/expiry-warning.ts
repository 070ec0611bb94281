import { sleep } from '../shared/async.ts';
import { log } from '../shared/log.ts';
import type { SandboxItem } from '../shared/store/sandbox-item.ts';
import { MINUTE_MS, SECOND_MS } from '../shared/units.ts';
import type { Guest } from './guest/guest.ts';
import type { GuestAccess } from './sandbox/gate.ts';

const WARNING_MS = MINUTE_MS;
const CHECK_EVERY_MS = SECOND_MS;

/** A minute before the lifetime limit, or halfway through a life of under two minutes. */
function warningTime({ sigterm_before_expiry, created_at, destroy_after_seconds }: SandboxItem): number | undefined {
  if (!sigterm_before_expiry || !destroy_after_seconds) return undefined;
  const lifeMs = destroy_after_seconds * SECOND_MS;
  return created_at + lifeMs - Math.min(WARNING_MS, lifeMs / 2);
}

/** A process that began after the warning was due is left alone, since it may be what saves the work. */
async function signalProcesses(guest: Guest, startedBefore: number): Promise<void> {
  const processes = await guest.listProcesses();
  const due = processes.filter(
    ({ leader_exited, created_at }) => !leader_exited && Date.parse(created_at) < startedBefore,
  );
  // One that has exited meanwhile refuses the signal, which must not keep it from the others.
  await Promise.allSettled(due.map(({ process_id }) => guest.signal(process_id, 'SIGTERM')));
}

/** Carries out `sigterm_before_expiry` until the guest stops. A limit that is moved gets a warning of its own. */
export async function warnOfExpiry(ownership: { item: SandboxItem }, { guest, ended }: GuestAccess): Promise<void> {
  let warnedAt: number | undefined;
  while (!ended.aborted) {
    try {
      await sleep(CHECK_EVERY_MS, ended);
      const at = warningTime(ownership.item);
      if (at === undefined || at === warnedAt || at > Date.now()) continue;
      await signalProcesses(guest, at);
      warnedAt = at;
    } catch (error) {
      if (!ended.aborted) log.warn('could not warn a guest of its expiry', { sandbox_id: ownership.item.id, error });
    }
  }
}
