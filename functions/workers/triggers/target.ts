// The sandbox of a run: woken or forked before the command, and paused or destroyed after it.

import { newId } from '../../../shared/ids.ts';
import { isEndingOrEnded, isStarting } from '../../../shared/lifecycle.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { isInterrupted, stateOf } from '../../../shared/store/sandbox-state.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { HOUR_MS, SECOND_MS } from '../../../shared/units.ts';
import { CreateSandbox } from '../../../shared/wire/sandboxes.ts';
import type { TriggerFork } from '../../../shared/wire/triggers.ts';
import type { Caller } from '../../control/caller.ts';
import { forkLabels } from '../../control/events/trigger-command.ts';
import { createSandbox } from '../../control/sandboxes/create.ts';
import { destroySandbox } from '../../control/sandboxes/destroy.ts';
import { ownSandbox, started, wrongState } from '../../control/sandboxes/lookup.ts';
import { pauseSandbox } from '../../control/sandboxes/pause.ts';
import { beginResume } from '../../control/sandboxes/resume.ts';
import { isFork, type RunItem, type RunLease } from '../../control/store/trigger-runs.ts';
import type { Ending } from './lane.ts';

/** A run fails if its command has not started this long after its event came. */
export const START_WITHIN_MS = 6 * HOUR_MS;

/** Trying again cannot help. */
export class RunFailed extends Error {}

/** A sandbox in `error` cannot recover unless its host may yet return and carry on. */
function isLost(item: SandboxItem): boolean {
  return isEndingOrEnded(item.status) || (item.status === 'error' && !isInterrupted(stateOf(item)));
}

/** Gets the run's sandbox running, whatever its `auto_resume`. One in `error` is never resumed: that could undo work. */
export async function wake(caller: Caller, lease: RunLease): Promise<string> {
  let item = await ownSandbox(caller, lease.item.sandbox_id ?? '');
  if (item.status === 'paused' || item.status === 'pausing') {
    if (!lease.item.woke) await lease.renew({ woke: true });
    item = await beginResume(caller, item, { cause: 'trigger', onlyIfAsleep: true });
  }
  if (isStarting(item.status)) item = await started(caller, item);
  if (isLost(item)) throw new RunFailed(wrongState(item, 'run the command').message);
  return item.id;
}

/** Makes the run's fork, unless an earlier worker did. */
export async function ensureFork(caller: Caller, lease: RunLease, fork: TriggerFork): Promise<void> {
  const { id, sandbox_id, trigger_name, after, timeout_seconds } = lease.item;
  const earlier = sandbox_id ? await getSandbox(caller.table, sandbox_id) : undefined;
  if (earlier && !isLost(earlier)) return;
  if (earlier) await destroySandbox(caller, earlier);
  const forkId = newId('sb');
  await lease.renew({ sandbox_id: forkId });
  const request = CreateSandbox.parse({
    ...fork,
    labels: { ...fork.labels, ...forkLabels(trigger_name, id) },
    // In case a worker that has lost the run still makes its fork.
    destroy_after_seconds: after === 'destroy' ? timeout_seconds + START_WITHIN_MS / SECOND_MS : undefined,
  });
  await createSandbox(caller, request, { id: forkId });
}

/** A run whose command never started puts things back as they were. */
export function endingOf(run: RunItem): Ending | undefined {
  if (run.process_id) return run.after === 'keep' ? undefined : run.after;
  if (isFork(run)) return 'destroy';
  return run.woke ? 'pause' : undefined;
}

export async function endSandbox(caller: Caller, { sandbox_id }: RunItem, ending: Ending): Promise<void> {
  const item = sandbox_id ? await getSandbox(caller.table, sandbox_id) : undefined;
  if (!item || isEndingOrEnded(item.status)) return;
  if (ending === 'destroy') await destroySandbox(caller, item);
  else if (item.status !== 'error') await pauseSandbox(caller, item, { when_idle: true });
}
