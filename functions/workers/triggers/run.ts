// Takes a trigger's run to its end. Each step is stored before the next begins and can be taken twice, so any worker can
// carry on from any point: take a seat, ready the sandbox, run the command, end the sandbox, report a failure, end.

import { backoffMs } from '../../../shared/async.ts';
import { hasCode } from '../../../shared/errors.ts';
import { log } from '../../../shared/log.ts';
import { HOUR_MS, SECOND_MS } from '../../../shared/units.ts';
import { type Caller, type ControlServices, callerFor } from '../../control/caller.ts';
import { RunMessage } from '../../control/events/event-queues.ts';
import { Guest } from '../../control/guest/guest.ts';
import {
  acquireRun,
  eventOf,
  getRun,
  isFork,
  isFree,
  type Outcome,
  RUN_LEASE_MS,
  type RunLease,
} from '../../control/store/trigger-runs.ts';
import { findTrigger, forkOf, openCommand } from '../../control/store/triggers.ts';
import { causeOf, HAND_OVER_AFTER_MS, lacksRoom, RETRY_MAX_MS, TROUBLES_MAX } from '../jobs.ts';
import { type Batch, type BatchResult, eachRecord } from './batch.ts';
import { followCommand, stageCommand } from './command.ts';
import { type Ending, leaveSeat, takeSeat } from './lane.ts';
import { endingOf, endSandbox, ensureFork, RunFailed, START_WITHIN_MS, wake } from './target.ts';

const WAIT_FOR_ROOM_MS = 5 * SECOND_MS;
const FINAL_CODES = ['invalid_request', 'forbidden', 'not_found', 'out_of_credit', 'incompatible_snapshot'] as const;

const failed = (reason: string): Outcome => ({ status: 'failed', reason });

/** Gives an outcome if the command is not to start. */
async function stage(caller: Caller, lease: RunLease, now: number): Promise<Outcome | undefined> {
  const { account_id, trigger_id, trigger_name, created_at, waiting = 'Other runs were ahead of it.' } = lease.item;
  const trigger = await findTrigger(caller.table, account_id, trigger_name);
  if (trigger?.id !== trigger_id) return { status: 'skipped', reason: 'The trigger was deleted.' };
  if (!trigger.enabled) return { status: 'skipped', reason: 'The trigger is disabled.' };
  const event = await eventOf(caller.table, lease.item);
  if (event === undefined || now - created_at > START_WITHIN_MS) {
    return failed(`It could not start within ${START_WITHIN_MS / HOUR_MS} hours. ${waiting}`);
  }
  const command = await openCommand(caller.secrets, trigger);
  const fork = forkOf(trigger);
  if (fork) await ensureFork(caller, lease, fork);
  await stageCommand(new Guest(caller, await wake(caller, lease)), lease, command, event);
  return undefined;
}

async function perform(caller: Caller, lease: RunLease, now: number): Promise<Outcome> {
  const refusal = lease.item.process_id ? undefined : await stage(caller, lease, now);
  if (refusal) return refusal;
  const guest = new Guest(caller, await wake(caller, lease));
  return followCommand(guest, lease, lease.item.process_id ?? '').catch((error: unknown) => {
    if (!hasCode(error, 'not_found')) throw error;
    return failed('The command is gone, as after a reboot or a rollback. It was not started again.');
  });
}

/** The outcome that an error makes final, or else it is thrown again, for another try. */
function outcomeOfError({ item: run }: RunLease, error: unknown, now: number): Outcome {
  if (error instanceof RunFailed || hasCode(error, ...FINAL_CODES)) return failed(error.message);
  const deadline = (run.started_at ?? now) + run.timeout_seconds * SECOND_MS;
  if (lacksRoom(error) ? now <= deadline : run.troubles < TROUBLES_MAX) throw error;
  return failed(`The command could not be ${run.process_id ? 'followed to its end' : 'started'}. ${causeOf(error)}`);
}

async function leave(caller: Caller, lease: RunLease): Promise<void> {
  const end = (ending: Ending): Promise<void> =>
    endSandbox(caller, lease.item, ending).catch((error: unknown) => {
      if (caller.signal.aborted || lease.item.troubles < TROUBLES_MAX) throw error;
      const { outcome } = lease.item;
      const reasons = [outcome?.reason, `Could not ${ending} the sandbox.`, causeOf(error)];
      return lease.renew({ outcome: { ...outcome, ...failed(reasons.filter(Boolean).join(' ')) } });
    });
  const ending = endingOf(lease.item);
  const ownsSandbox = isFork(lease.item);
  if (ending && ownsSandbox) await end(ending);
  const next = await leaveSeat(caller.table, lease.item, ownsSandbox ? undefined : ending, end);
  await Promise.all(next.map((run) => caller.eventQueues.queueRun(run)));
  await lease.renew({ left: true });
}

async function advance(caller: Caller, lease: RunLease, now: number): Promise<void> {
  if (!lease.item.outcome) {
    const outcome = await perform(caller, lease, now).catch((error: unknown) => {
      caller.signal.throwIfAborted();
      return outcomeOfError(lease, error, now);
    });
    await lease.renew({ outcome, troubles: 0, waiting: undefined });
  }
  if (!lease.item.left) await leave(caller, lease);
  const { account_id, trigger_id, trigger_name, id: run_id, event_id, outcome } = lease.item;
  if (outcome?.status === 'failed') {
    const about = { account_id, trigger_id, trigger_name, run_id, event_id, reason: outcome.reason };
    await caller.eventQueues.deadLetter({
      type: 'run.failed',
      ...about,
      event: await eventOf(caller.table, lease.item),
    });
  }
  await lease.release({ ended_at: Date.now() });
}

/** Releases a run that is not finished, and queues it again. */
async function retryLater(caller: Caller, lease: RunLease, error: unknown): Promise<void> {
  const { id, troubles } = lease.item;
  const isError = !caller.signal.aborted && !lacksRoom(error);
  if (isError) log.warn('a run met an error', { run_id: id, error });
  const waitMs = isError ? backoffMs(troubles, SECOND_MS, RETRY_MAX_MS) : lacksRoom(error) ? WAIT_FOR_ROOM_MS : 0;
  await lease.release({
    due_at: Date.now() + waitMs + RUN_LEASE_MS,
    troubles: troubles + Number(isError),
    waiting: caller.signal.aborted ? undefined : causeOf(error),
  });
  await caller.eventQueues.queueRun(lease.item, waitMs);
}

/** Takes a run as far as it goes. Any number of calls may overlap. `handOver` aborts when this worker has to stop. */
export async function processRun(
  services: ControlServices,
  { account_id, run_id }: { account_id: string; run_id: string },
  handOver: AbortSignal,
  now: number = Date.now(),
): Promise<void> {
  const { table } = services;
  const run = await getRun(table, account_id, run_id);
  if (!run || !isFree(run, now)) return;
  if (!run.seated && !(await takeSeat(table, run))) return;
  const lease = await acquireRun(table, run, now);
  if (!lease) return;
  const signal = AbortSignal.any([handOver, lease.ended]);
  const caller = callerFor(services, { kind: 'trigger', id: run.trigger_id, account_id }, signal);
  try {
    await advance(caller, lease, now);
  } catch (error) {
    if (!lease.ended.aborted) await retryLater(caller, lease, error);
  } finally {
    lease.abandon();
  }
}

export async function processRunBatch(services: ControlServices, batch: Batch): Promise<BatchResult> {
  const handOver = new AbortController();
  const timer = setTimeout(() => handOver.abort(), HAND_OVER_AFTER_MS);
  try {
    return await eachRecord(batch, async ({ body }) =>
      processRun(services, RunMessage.parse(JSON.parse(body)), handOver.signal),
    );
  } finally {
    clearTimeout(timer);
  }
}
