import { backoffMs, sleep } from '../../../shared/async.ts';
import { TorporError } from '../../../shared/errors.ts';
import { IDLE_CAUSE } from '../../../shared/lifecycle.ts';
import { HOLD_WAIT_MS } from '../../../shared/limits.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { AGENT_SILENT } from '../../../shared/store/sandbox-reason.ts';
import { isLeaving, stateOf } from '../../../shared/store/sandbox-state.ts';
import type { Caller } from '../caller.ts';
import { ownSandbox, started, wrongState } from '../sandboxes/lookup.ts';
import { beginResume } from '../sandboxes/resume.ts';
import { isOwned, type Owned } from './host-call.ts';

const RETRY_FIRST_MS = 10;
const RETRY_MAX_MS = 1000;

const isAsleep = ({ status }: SandboxItem): boolean => status === 'paused' || status === 'pausing';

/**
 * Gets a call to a running guest: it wakes a sleeping one, waits for a starting one, and follows one that moves.
 * `attempt` gives `undefined` if the host did nothing.
 */
export async function whenRunning<T>(
  caller: Caller,
  id: string,
  attempt: (item: Owned) => Promise<T | undefined>,
): Promise<T> {
  const deadline = Date.now() + HOLD_WAIT_MS;
  for (let refusals = 0; ; refusals++) {
    let item = await started(caller, await ownSandbox(caller, id), deadline - Date.now());
    if (isAsleep(item)) {
      // A call that found the sandbox running was activity, so the idle pause that overtook it is undone.
      const overtaken = refusals > 0 && item.ordered.cause === IDLE_CAUSE;
      if (!item.auto_resume && !overtaken && !isLeaving(stateOf(item))) throw wrongState(item, 'reach the guest');
      const waking = await beginResume(caller, item, { cause: 'wake', onlyIfAsleep: true });
      item = await started(caller, waking, deadline - Date.now());
    }
    if (item.status === 'running' && isOwned(item)) {
      const result = await attempt(item);
      if (result !== undefined) return result;
    } else if (!isAsleep(item)) {
      throw wrongState(item, 'reach the guest');
    }
    if (item.status === 'running' && item.agent_silent && Date.now() >= deadline) {
      throw new TorporError('guest_unreachable', `${AGENT_SILENT} Nothing was done.`);
    }
    if (Date.now() >= deadline) {
      throw new TorporError('unavailable', `Host ${item.host_id} is not serving the sandbox. Nothing was done.`);
    }
    await sleep(backoffMs(refusals, RETRY_FIRST_MS, RETRY_MAX_MS), caller.signal);
  }
}
