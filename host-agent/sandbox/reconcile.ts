import { messageOf, TorporError } from '../../shared/errors.ts';
import { SHUTDOWN_CAUSE } from '../../shared/lifecycle.ts';
import { log } from '../../shared/log.ts';
import { describeReason, type Reason } from '../../shared/store/reason-codes.ts';
import type { SandboxEdit } from '../../shared/store/sandbox-edit.ts';
import { type Cause, type SandboxItem, startPointOf } from '../../shared/store/sandbox-item.ts';
import { failureOf } from '../../shared/store/sandbox-reason.ts';
import { hasUnsavedWork, rollbackOf, stateOf } from '../../shared/store/sandbox-state.ts';
import {
  changeOwnerUrl,
  finishDestroy,
  finishPause,
  finishRescue,
  finishRollback,
  markError,
  markFailed,
  markRunning,
  regainHost,
} from '../../shared/store/sandbox-transitions.ts';
import { isDiskLoss } from '../../shared/system/local-file.ts';
import type { Host } from '../host.ts';
import { Stopwatch } from '../stopwatch.ts';
import { clause, rethrowIfOurs } from './failures.ts';
import { type HostedSandbox, PAUSED } from './hosted-sandbox.ts';
import { Maintenance, stopwatchFor } from './maintenance.ts';
import type { Outcomes } from './orders.ts';
import { nextStep, type Step } from './plan.ts';
import { rescueDisk } from './rescue.ts';
import type { Captured } from './uploader.ts';

/** Whether a pause was ordered by the platform, which cannot let the guest run on. */
function mustStop({ actor, cause }: Cause): boolean {
  return actor === 'meter' || actor === 'drain' || cause === SHUTDOWN_CAUSE;
}

type Transition = (item: SandboxItem) => SandboxEdit | undefined;

function ifRollingBack(edit: Transition): Transition {
  return (item) => rollbackOf(stateOf(item)) && edit(item);
}

/** Carries out the steps that `nextStep` chooses, one a call. */
export class Reconciler {
  readonly #host: Host;
  readonly #hosted: HostedSandbox;
  readonly #requestStep: () => void;
  readonly #carryOn: () => void;
  readonly #maintenance: Maintenance;
  /** The pause under way: its capture, whose upload runs beside later steps, and its timings. */
  #pause: { captureId: number; watch: Stopwatch } | undefined;

  /** `carryOn` requests a step that follows a write of this host's own, and so need not read the item. */
  constructor(host: Host, hosted: HostedSandbox, outcomes: Outcomes, requestStep: () => void, carryOn: () => void) {
    this.#host = host;
    this.#hosted = hosted;
    this.#requestStep = requestStep;
    this.#carryOn = carryOn;
    this.#maintenance = new Maintenance(hosted, outcomes, requestStep);
  }

  async step(): Promise<void> {
    const item = await this.#hosted.ownership.write((newest) => changeOwnerUrl(newest, this.#host.url));
    await this.#execute(item, this.#plan(item));
  }

  #plan(item: SandboxItem, hasCapture?: boolean): Step {
    const { alive, uploader } = this.#hosted;
    const local = { hasVm: alive, hasDisk: uploader !== undefined, uploadingCaptureId: this.#pause?.captureId };
    return nextStep(stateOf(item), { ...local, frozen: item.frozen, hasCapture });
  }

  async #execute(item: SandboxItem, step: Step): Promise<void> {
    switch (step.do) {
      case 'wait':
        return;
      case 'check-capture':
        return this.#execute(item, this.#plan(item, await this.#hosted.volume.hasCapture(step.capture.capture_id)));
      case 'start':
        return this.#start(item, step.from);
      case 'save-capture':
        return this.#saveCapture(step.capture);
      case 'roll-back':
        return this.#rollBack(item);
      case 'keep-running':
        return this.#maintenance.step(item);
      case 'upload-pause':
        return this.#uploadPause(item, step.capture);
      case 'finish-pause':
        return this.#finishPause(item);
      case 'carry-on':
        return this.#move(item, regainHost);
      case 'rescue-disk':
        return this.#rescueDisk();
      case 'report-loss':
        return this.#reportLoss(item);
      case 'destroy':
        await this.#hosted.flushBuckets();
        await this.#hosted.discard(new TorporError('wrong_state', 'The sandbox was destroyed.'));
        return this.#move(item, finishDestroy);
    }
  }

  /** Writes the outcome of a step, unless the sandbox has been told something else meanwhile. */
  async #move(from: SandboxItem, transition: Transition, also: SandboxEdit = {}): Promise<void> {
    let edit: SandboxEdit | undefined;
    const item = await this.#hosted.ownership.write((newest) => {
      edit = newest.status === from.status ? transition(newest) : undefined;
      return edit && { ...edit, ...also };
    });
    const { id: sandbox_id, request_id, status } = item;
    const reason = failureOf(item);
    log.info('sandbox moved', { sandbox_id, request_id, from: from.status, status, reason, ms: also.timings_ms });
    const moreToDo = item.disk_grown === false || item.checkpoints_wanted.length > 0 || item.pause_when_idle;
    const isNewOrder = status !== edit?.state?.status || edit.ordered || also.ordered;
    if (isNewOrder || (status === 'running' && moreToDo)) this.#requestStep();
  }

  async #saveCapture(capture: Captured): Promise<void> {
    const { uploader } = this.#hosted;
    await (this.#pause?.captureId === capture.capture_id ? uploader?.settled() : uploader?.save(capture));
    this.#pause = undefined;
    this.#requestStep();
  }

  async #start(item: SandboxItem, from: Extract<Step, { do: 'start' }>['from']): Promise<void> {
    const hosted = this.#hosted;
    const watch = stopwatchFor(item);
    const hadWork = hosted.uploader !== undefined && (from === 'disk' || hasUnsavedWork(stateOf(item)));
    const bootsSaved = from === 'disk' ? !hosted.uploader : from === 'snapshot' && item.saved?.disk_only;
    let facts: SandboxEdit;
    try {
      if (from === 'disk') await hosted.boot(watch);
      if (from === 'snapshot') await hosted.restore(watch);
      await hosted.wake(watch);
      // An agent that answers after this is noticed by the next step, which grows the disk again.
      facts = this.#maintenance.guestFacts();
      await this.#maintenance.growDisk();
    } catch (error) {
      rethrowIfOurs(error);
      log.warn('a guest did not start', { sandbox_id: item.id, request_id: item.request_id, error });
      return this.#reportFailedStart(item, error, hadWork);
    }
    const now = Date.now();
    await this.#move(item, markRunning, {
      ...facts,
      booted_unsynced: (bootsSaved && startPointOf(item)?.unsynced) || undefined,
      timings_ms: watch.phases,
      ...(item.running_at ? { last_resumed_at: now } : { running_at: now }),
      ...(item.status === 'creating' && { spawn_ms: now - item.created_at }),
    });
  }

  async #reportFailedStart(item: SandboxItem, error: unknown, hadWork: boolean): Promise<void> {
    const failure = { code: 'start_failed', error: clause(await this.#causeOf(error)), kept: 'nothing' } as const;
    if (hadWork) {
      await this.#hosted.dropMachine(describeReason(failure));
      const kept = isDiskLoss(error) ? 'damaged_disk' : 'disk';
      return this.#move(item, (newest) => markError(newest, { ...failure, kept }, 'disk'));
    }
    await this.#hosted.discard(new TorporError('guest_unreachable', describeReason(failure)));
    await this.#move(
      item,
      (newest) =>
        markFailed(newest, failure) ??
        markError(newest, { ...failure, kept: newest.staged ? 'staged' : 'snapshot' }, 'nothing'),
    );
  }

  async #rescueDisk(): Promise<void> {
    const outcome = await rescueDisk(this.#host, this.#hosted).then(
      (rescued) => ({ rescued }),
      (error: unknown): { reason: Reason } => {
        // Trying again would hold up the drain for ever.
        if (!isDiskLoss(error)) throw error;
        return { reason: { code: 'rescue_failed', error: clause(error) } };
      },
    );
    await this.#hosted.ownership.write((item) => finishRescue(item, outcome));
  }

  /** Saves the present state for the checkpoints that wait for it, and only then drops it. */
  async #rollBack(item: SandboxItem): Promise<void> {
    const { ownership, uploader } = this.#hosted;
    const rolledBack = new TorporError('wrong_state', 'The sandbox was rolled back.');
    if (hasUnsavedWork(stateOf(item))) {
      const frozen = await this.#stopAndCapture(item, new Stopwatch(), rolledBack);
      if (!frozen) return;
      await ownership.write(ifRollingBack(() => ({ frozen })));
      await uploader?.save(frozen);
    }
    const delivered = await ownership.write(
      ifRollingBack(({ checkpoints_wanted }) => ({ deliver: { to: checkpoints_wanted } })),
    );
    if (rollbackOf(stateOf(delivered))) {
      await this.#hosted.discard(rolledBack);
      await ownership.write(finishRollback);
    }
    this.#requestStep();
  }

  /** A VMM that cannot read its files says little. The storage behind them knows why. */
  async #causeOf(error: unknown): Promise<unknown> {
    const stats = await this.#host.storage.stats(this.#hosted.name).catch(() => undefined);
    return stats?.problem ?? error;
  }

  async #reportLoss(item: SandboxItem): Promise<void> {
    const why = messageOf(await this.#causeOf(this.#hosted.machine?.death ?? 'Its VM ended while its host was away.'));
    await this.#hosted.dropMachine(why);
    const reason: Reason = { code: 'vm_ended', error: why, has_disk: this.#hosted.uploader !== undefined };
    const also = { frozen: undefined, ordered: { actor: 'host', cause: 'VM ended' } };
    await this.#move(item, (newest) => markError(newest, reason, reason.has_disk ? 'disk' : 'room'), also);
  }

  async #finishPause(item: SandboxItem): Promise<void> {
    const watch = this.#pause?.watch;
    watch?.lap('upload');
    await this.#hosted.discard(PAUSED);
    watch?.lap('release');
    await this.#move(item, finishPause, { timings_ms: watch?.phases });
  }

  async #uploadPause(item: SandboxItem, inherited: Captured | undefined): Promise<void> {
    const hosted = this.#hosted;
    const watch = stopwatchFor(item);
    const frozen = inherited ?? (await this.#stopAndCapture(item, watch, PAUSED));
    if (!frozen) return;
    await hosted.uploader?.prepare(({ status }) => (status === 'pausing' ? { frozen } : undefined));
    this.#pause = { captureId: frozen.capture_id, watch };
    // It fails only when the sandbox or the capture is lost, and the next step finds out which.
    const startOver = (): void => {
      if (this.#pause?.watch === watch) this.#pause = undefined;
      this.#requestStep();
    };
    void hosted.uploader?.save(frozen).then(this.#carryOn, startOver);
    if (hosted.ownership.item.status !== 'pausing') this.#requestStep();
  }

  /** Stops and captures the guest. If that fails, the sandbox runs on and says why, unless it has to stop. */
  async #stopAndCapture(item: SandboxItem, watch: Stopwatch, why: TorporError): Promise<Captured | undefined> {
    try {
      return await this.#hosted.stopAndCapture(watch, why);
    } catch (error) {
      rethrowIfOurs(error);
      log.warn('a snapshot could not be taken', { sandbox_id: item.id, request_id: item.request_id, error });
      if (this.#hosted.alive && this.#hosted.uploader?.loss && mustStop(item.ordered)) {
        // It can never be saved, so the order would be repeated for ever. Its disk and its last good snapshot stay.
        const reason: Reason = { code: 'stopped_unsaved', cause: item.ordered.cause };
        await this.#hosted.shutDown(new TorporError('guest_unreachable', describeReason(reason)));
        await this.#move(item, (newest) => markError(newest, reason, 'disk'));
      } else if (this.#hosted.alive) {
        await this.#hosted.wake();
        const reason: Reason = { code: 'save_failed', error: clause(error) };
        const deliver = { to: item.checkpoints_wanted, reason: describeReason(reason) };
        await this.#move(item, (newest) => markRunning(newest, reason), { deliver });
      } else {
        await this.#reportLoss(item);
      }
      return undefined;
    }
  }
}
