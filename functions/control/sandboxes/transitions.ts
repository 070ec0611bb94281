import { hasCode, TorporError } from '../../../shared/errors.ts';
import { isDoomed, isInBetween, isStarting } from '../../../shared/lifecycle.ts';
import { HOLD_WAIT_MS, LIFECYCLE_WAIT_MS } from '../../../shared/limits.ts';
import { incompatible } from '../../../shared/snapshots/compatibility.ts';
import { getHost, release } from '../../../shared/store/hosts.ts';
import type { SandboxEdit } from '../../../shared/store/sandbox-edit.ts';
import { hasSealedEnvs } from '../../../shared/store/sandbox-envs.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { changeSandbox, orderSandbox } from '../../../shared/store/sandboxes.ts';
import type { PauseSandbox, ResumeSandbox } from '../../../shared/wire/sandboxes.ts';
import { admit } from '../billing/admission.ts';
import type { Caller } from '../caller.ts';
import { keyToRestore, place } from '../placement/place.ts';
import { beginDestroy } from './destroy.ts';
import { ownSandbox, watch, wrongState } from './lookup.ts';

/** How often a resume starts over because the sandbox changed under it. */
const RESUME_ATTEMPTS_MAX = 8;
/** How long a resume that found no room looks for a rival that took it for the same sandbox. */
const RIVAL_WAIT_MS = 500;

export interface Resumption extends ResumeSandbox {
  /** For the audit trail. */
  cause: string;
  /** Leaves an `error` alone, which only an explicit call may get past. */
  onlyIfAsleep?: boolean;
  /** Starts again even if it runs, from whatever `edit` sets. */
  restart?: { compatibilityKey?: string; edit?: (item: SandboxItem) => SandboxEdit };
}

function because({ actor, requestId }: Caller, cause: string): Pick<SandboxEdit, 'ordered' | 'request_id'> {
  return { ordered: { actor: actor.id, cause }, request_id: requestId };
}

/** Holds a call until a starting sandbox has started, or has failed to. */
export async function started(
  caller: Caller,
  seen: SandboxItem,
  timeoutMs: number = HOLD_WAIT_MS,
): Promise<SandboxItem> {
  const item = await watch(caller, seen, ({ status }) => !isStarting(status), timeoutMs);
  if (isStarting(item.status)) throw new TorporError('unavailable', `The sandbox is still ${item.status}. Try again.`);
  return item;
}

/** Whether the sandbox has left `status` and given back its room, so that the caller's next create finds it. */
function past(status: SandboxItem['status']): (item: SandboxItem) => boolean {
  return (item) => item.status !== status && !item.follow_ups.some(({ kind }) => kind === 'release_room');
}

/** Waits out whatever another call has ordered since, so that a 202 always means that the time ran out. */
function settled(caller: Caller, item: SandboxItem, deadline: number): Promise<SandboxItem> {
  return watch(caller, item, ({ status }) => !isInBetween(status), deadline - Date.now());
}

/** Gives a sandbox that is `running` if a call woke it meanwhile, or if the pause waits for other clients. */
export async function pauseSandbox(
  caller: Caller,
  seen: SandboxItem,
  { when_idle }: PauseSandbox = {},
): Promise<SandboxItem> {
  const deadline = Date.now() + LIFECYCLE_WAIT_MS;
  const { item } = await orderSandbox(caller, await started(caller, seen, LIFECYCLE_WAIT_MS), (newest) => {
    if (newest.status === 'running' && when_idle) {
      return { pause_when_idle: { actor: caller.actor.id, request_id: caller.requestId, client_id: caller.clientId } };
    }
    if (newest.status === 'running') return { status: 'pausing', ...because(caller, 'pause') };
    if (newest.status === 'pausing' || newest.status === 'paused') {
      return newest.leaving ? { leaving: undefined, ...because(caller, 'pause') } : undefined;
    }
    throw wrongState(newest, 'pause');
  });
  const isOver = (newest: SandboxItem): boolean => past('pausing')(newest) && !isPauseUndecided(newest);
  const outcome = await watch(caller, item, isOver, deadline - Date.now());
  if (outcome.reason && outcome.status !== 'paused' && !outcome.pause_when_idle) {
    throw new TorporError('internal', outcome.reason, { status: outcome.status });
  }
  return settled(caller, outcome, deadline);
}

/** Whether its host has yet to look for other clients. */
export function isPauseUndecided({ status, pause_when_idle }: SandboxItem): boolean {
  return status === 'running' && pause_when_idle !== undefined && !pause_when_idle.waiting;
}

function isOrderedBy({ requestId }: Caller, before: SandboxItem, now: SandboxItem): boolean {
  return now.request_id === requestId && before.request_id !== requestId;
}

/** Gives `undefined` if the item changed meanwhile, with nothing done. */
async function orderResume(
  caller: Caller,
  seen: SandboxItem,
  request: Resumption,
  keepOwner: boolean,
): Promise<SandboxItem | undefined> {
  const { table } = caller;
  const { cold, restart, host_id } = request;
  const compatibilityKey = restart ? restart.compatibilityKey : cold ? undefined : keyToRestore(seen.saved);
  const owner = keepOwner
    ? undefined
    : await place(table, {
        sandboxId: seen.id,
        memMib: seen.mem_mib,
        compatibilityKey,
        sealedEnvs: hasSealedEnvs(seen),
        prefer: seen.host_id,
        only: host_id,
      });
  const giveBack = async (): Promise<undefined> => {
    if (owner) await release(table, owner.host_id, owner.reservation_id, seen.mem_mib);
  };

  const edit: SandboxEdit = { status: 'resuming', cold, ...because(caller, request.cause), ...(owner && { owner }) };
  // A cold resume on the host that has the disk gives nothing up, so that host has to say if the disk is gone.
  if (seen.status === 'error' && !(cold && keepOwner)) edit.unsaved = false;
  if (cold && seen.rescued) edit.saved = seen.rescued;
  const { item, ordered } = await orderSandbox(caller, seen, (newest) =>
    newest.status === seen.status && newest.owner_epoch === seen.owner_epoch
      ? { ...edit, ...restart?.edit?.(newest) }
      : undefined,
  ).catch(async (error: unknown) => {
    // Any other failure may be of a write that landed. Its host frees the room if it did not.
    if (error instanceof TorporError) await giveBack();
    throw error;
  });
  // A write whose answer was lost looks like a lost race, but leaves its marks.
  const landed = owner ? item.owner?.reservation_id === owner.reservation_id : isOrderedBy(caller, seen, item);
  return ordered || landed ? item : giveBack();
}

/** Sets a sandbox on its way to `running`, unless it already is. */
export async function beginResume(caller: Caller, seen: SandboxItem, request: Resumption): Promise<SandboxItem> {
  const { restart } = request;
  let item = seen;
  for (let attempt = 0; attempt < RESUME_ATTEMPTS_MAX; attempt++) {
    if (restart) item = await started(caller, item, LIFECYCLE_WAIT_MS);
    const { status, owner } = item;
    // Getting past an `error` gives up work, which nobody has agreed to if it began during this call.
    const mayLeaveError = seen.status === 'error' && !request.onlyIfAsleep;
    if (isDoomed(status) || (status === 'error' && !mayLeaveError)) throw wrongState(item, 'resume');
    if (status === 'forking') {
      item = await started(caller, item, LIFECYCLE_WAIT_MS);
      continue;
    }
    const moving = owner !== undefined && owner.host_id !== (request.host_id ?? owner.host_id);
    if (!moving && !restart && (status === 'running' || isStarting(status))) return item;

    // The host is read after the item. A lease seen revoked here was revoked after anything its holder last wrote.
    const host = owner && (await getHost(caller.table, owner.host_id));
    if (status === 'pausing' && (moving || host?.status !== 'active')) {
      // Another host can start only from the bucket, so this one case waits for the upload.
      item = await watch(caller, item, past('pausing'));
      if (item.status === 'pausing') throw new TorporError('unavailable', 'The sandbox is still pausing. Try again.');
      continue;
    }
    const keepOwner = host !== undefined && (status !== 'error' || host.status !== 'dead');
    if (moving && keepOwner) {
      const advice = status === 'error' ? 'Resume it there and pause it' : 'Pause it';
      throw new TorporError('wrong_state', `The sandbox is on host ${item.host_id}. ${advice} before moving it.`);
    }
    const restoresSaved = status === 'error' && !item.interrupted && !request.cold;
    const key = restart ? restart.compatibilityKey : restoresSaved ? keyToRestore(item.saved) : undefined;
    if (keepOwner && key && key !== host.compatibility_key) throw incompatible(key, `Its host ${host.id} cannot`);

    const order = (): Promise<SandboxItem | undefined> => orderResume(caller, item, request, keepOwner);
    const resuming = await admit(caller, [item.id], order).catch(async (error: unknown) => {
      if (hasCode(error, 'out_of_credit')) throw error;
      // The room or quota that this call lacked may have gone to another call that resumes the same sandbox.
      const now = await watch(caller, item, (newest) => newest.status !== status, RIVAL_WAIT_MS);
      if (isOrderedBy(caller, item, now)) return now;
      if (now.status === status) throw error;
      return undefined;
    });
    if (resuming) return resuming;
    item = await ownSandbox(caller, item.id);
  }
  throw new TorporError('unavailable', 'The sandbox keeps changing state. Try again.');
}

export async function awaitRunning(caller: Caller, item: SandboxItem): Promise<SandboxItem> {
  const deadline = Date.now() + LIFECYCLE_WAIT_MS;
  const outcome = await watch(caller, item, ({ status }) => !isStarting(status));
  if (outcome.reason && outcome !== item) throw new TorporError('internal', outcome.reason, { status: outcome.status });
  return settled(caller, outcome, deadline);
}

export async function resumeSandbox(caller: Caller, seen: SandboxItem, request: ResumeSandbox): Promise<SandboxItem> {
  const cause = request.cold ? 'cold resume' : 'resume';
  // Whoever resumes a sandbox wants it running, so a pause that waits for other clients is called off.
  const item = await changeSandbox(caller.table, seen, ({ pause_when_idle }) =>
    pause_when_idle ? { pause_when_idle: undefined } : undefined,
  );
  return awaitRunning(
    caller,
    await beginResume(caller, item, { ...request, cause, onlyIfAsleep: seen.status !== 'error' }),
  );
}

export async function rebootSandbox(caller: Caller, seen: SandboxItem): Promise<SandboxItem> {
  return awaitRunning(caller, await beginResume(caller, seen, { cold: true, cause: 'reboot', restart: {} }));
}

export async function destroySandbox(caller: Caller, seen: SandboxItem): Promise<SandboxItem> {
  return watch(caller, await beginDestroy(caller, seen, () => because(caller, 'destroy')), past('destroying'));
}
