import { messageOf, TorporError } from '../../shared/errors.ts';
import { SHUTDOWN_CAUSE } from '../../shared/lifecycle.ts';
import { log } from '../../shared/log.ts';
import type { SandboxEdit } from '../../shared/store/sandbox-edit.ts';
import type { Cause, SandboxItem } from '../../shared/store/sandbox-item.ts';
import { isDiskLoss } from '../../shared/system/local-file.ts';
import { Stopwatch } from '../../shared/time.ts';
import type { Host } from '../host.ts';
import { rethrowIfOurs, sentence } from './failures.ts';
import { type HostedSandbox, PAUSED } from './hosted-sandbox.ts';
import { type LocalFacts, nextStep, type Step } from './plan.ts';
import { rescueDisk } from './rescue.ts';
import { stopwatchFor, Upkeep } from './upkeep.ts';
import type { Captured } from './uploader.ts';

const RECOVERY =
  'Resume it with {"cold": true} to boot its newest disk, or without to go back to last_durable_at and lose later work.';
const DISK_LOST = 'Resume it without "cold" to go back to last_durable_at and lose later work.';
const DISK_GONE = 'Its host no longer has its disk. Any resume goes back to last_durable_at and loses later work.';

/** Whether a pause was ordered by the platform, which cannot let the guest run on. */
function mustStop({ actor, cause }: Cause): boolean {
  return actor === 'meter' || actor === 'drain' || cause === SHUTDOWN_CAUSE;
}

/** Carries out the steps that `nextStep` chooses, one a call. */
export class Reconciler {
  readonly #host: Host;
  readonly #hosted: HostedSandbox;
  readonly #requestStep: () => void;
  readonly #upkeep: Upkeep;
  /** The pause under way: its capture, whose upload runs beside later steps, and its timings. */
  #pause: { captureId: number; watch: Stopwatch } | undefined;

  constructor(host: Host, hosted: HostedSandbox, requestStep: () => void) {
    this.#host = host;
    this.#hosted = hosted;
    this.#requestStep = requestStep;
    this.#upkeep = new Upkeep(hosted, requestStep);
  }

  async step(): Promise<void> {
    const { url } = this.#host;
    const item = await this.#hosted.ownership.write(({ owner }) =>
      owner && owner.url !== url ? { owner: { ...owner, url } } : undefined,
    );
    await this.#execute(item, nextStep(item, this.#localFacts()));
  }

  #localFacts(): LocalFacts {
    const { alive, uploader } = this.#hosted;
    return { hasVm: alive, hasDisk: uploader !== undefined, uploadingCaptureId: this.#pause?.captureId };
  }

  async #execute(item: SandboxItem, step: Step): Promise<void> {
    switch (step.do) {
      case 'wait':
        return;
      case 'check-capture': {
        const hasCapture = await this.#hosted.hasCapture(step.capture.capture_id);
        return this.#execute(item, nextStep(item, { ...this.#localFacts(), hasCapture }));
      }
      case 'start':
        return this.#start(item, step.from);
      case 'save-capture':
        return this.#saveCapture(step.capture);
      case 'roll-back':
        return this.#rollBack(item, step.to);
      case 'keep-running':
        return this.#upkeep.step(item);
      case 'upload-pause':
        return this.#uploadPause(item, step.capture);
      case 'finish-pause':
        return this.#finishPause(item);
      case 'carry-on': {
        const ordered = { actor: 'host', cause: 'host returned' };
        return this.#move(item, { status: step.status, cold: item.cold, leaving: item.leaving, ordered });
      }
      case 'rescue-disk':
        return this.#rescueDisk();
      case 'report-loss':
        return this.#reportLoss(item);
      case 'destroy':
        await this.#hosted.flushBuckets();
        await this.#hosted.discard(new TorporError('wrong_state', 'The sandbox was destroyed.'));
        return this.#move(item, { status: 'destroyed' });
    }
  }

  /** Writes the outcome of a step, unless the sandbox has been told something else meanwhile. */
  async #move(from: SandboxItem, edit: SandboxEdit): Promise<void> {
    const item = await this.#hosted.ownership.write(({ status }) => (status === from.status ? edit : undefined));
    const { id: sandbox_id, request_id, status, reason } = item;
    log.info('sandbox moved', { sandbox_id, request_id, from: from.status, status, reason, ms: edit.timings_ms });
    const moreToDo = item.disk_grown === false || item.checkpoints_wanted.length > 0 || item.pause_when_idle;
    if (status !== edit.status || edit.ordered || (status === 'running' && moreToDo)) this.#requestStep();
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
    const hadWork = hosted.uploader !== undefined && (item.cold || item.unsaved);
    const bootsSaved = from === 'disk' ? !hosted.uploader : from === 'snapshot' && item.saved?.disk_only;
    let facts: SandboxEdit;
    try {
      if (from === 'disk') await hosted.boot(watch);
      if (from === 'snapshot') await hosted.restore(watch);
      await hosted.wake(watch);
      // An agent that answers after this is noticed by the next step, which grows the disk again.
      facts = this.#upkeep.guestFacts();
      await this.#upkeep.growDisk();
    } catch (error) {
      rethrowIfOurs(error);
      log.warn('a guest did not start', { sandbox_id: item.id, request_id: item.request_id, error });
      const reason = sentence('It could not be started', await this.#causeOf(error));
      if (hadWork) {
        await hosted.dropMachine(reason);
        return this.#move(item, { status: 'error', reason: `${reason} ${isDiskLoss(error) ? DISK_LOST : RECOVERY}` });
      }
      await hosted.discard(new TorporError('guest_unreachable', reason));
      if (item.status === 'creating') return this.#move(item, { status: 'failed', reason });
      return this.#move(item, { status: 'error', owner: undefined, reason: `${reason} Its snapshot is unchanged.` });
    }
    const now = Date.now();
    await this.#move(item, {
      status: 'running',
      unsaved: true,
      ...facts,
      booted_unsynced: (bootsSaved && item.saved?.unsynced) || undefined,
      timings_ms: watch.phases,
      ...(item.running_at ? { last_resumed_at: now } : { running_at: now }),
      ...(item.status === 'creating' && { spawn_ms: now - item.created_at }),
    });
  }

  async #rescueDisk(): Promise<void> {
    const outcome = await rescueDisk(this.#host, this.#hosted).then(
      (rescued): SandboxEdit => ({ rescued }),
      (error: unknown): SandboxEdit => {
        // Trying again would hold up the drain for ever.
        if (!isDiskLoss(error)) throw error;
        return { reason: `${sentence('Its disk could not be saved', error)} ${DISK_GONE}` };
      },
    );
    await this.#hosted.ownership.write(({ status, leaving }) =>
      status === 'error' && leaving ? { ...outcome, leaving: undefined, owner: undefined } : undefined,
    );
  }

  /** Saves the present state for the checkpoints that wait for it, and only then drops it. */
  async #rollBack(item: SandboxItem, { saved, shared }: NonNullable<SandboxItem['rollback']>): Promise<void> {
    const { ownership, uploader } = this.#hosted;
    const rolledBack = new TorporError('wrong_state', 'The sandbox was rolled back.');
    if (item.unsaved) {
      const frozen = await this.#stopAndCapture(item, new Stopwatch(), rolledBack);
      if (!frozen) return;
      await ownership.write(({ rollback }) => rollback && { frozen });
      await uploader?.save(frozen);
    }
    const { rollback } = await ownership.write(
      ({ rollback, checkpoints_wanted }) => rollback && { deliver: { to: checkpoints_wanted } },
    );
    if (!rollback) return this.#requestStep();
    await this.#hosted.discard(rolledBack);
    await ownership.write((newest) => {
      const swap = { saved, shared: [...new Set([...newest.shared, ...shared])], rolled_back_at: Date.now() };
      return newest.rollback && { ...swap, rollback: undefined, frozen: undefined };
    });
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
    const ordered = { actor: 'host', cause: 'VM ended' };
    const left = this.#hosted.uploader
      ? { reason: `${why} ${RECOVERY}` }
      : { reason: `${why} ${DISK_GONE}`, unsaved: false };
    await this.#move(item, { status: 'error', frozen: undefined, interrupted: undefined, ordered, ...left });
  }

  async #finishPause(item: SandboxItem): Promise<void> {
    const watch = this.#pause?.watch;
    watch?.lap('upload');
    await this.#hosted.discard(PAUSED);
    watch?.lap('release');
    await this.#move(item, { status: 'paused', owner: undefined, timings_ms: watch?.phases });
  }

  async #uploadPause(item: SandboxItem, inherited: Captured | undefined): Promise<void> {
    const hosted = this.#hosted;
    const watch = stopwatchFor(item);
    const frozen = inherited ?? (await this.#stopAndCapture(item, watch, PAUSED));
    if (!frozen) return;
    await hosted.ownership.write(({ status }) => (status === 'pausing' ? { frozen } : undefined));
    this.#pause = { captureId: frozen.capture_id, watch };
    // It fails only when the sandbox or the capture is lost, and the next step finds out which.
    const startOver = (): void => {
      if (this.#pause?.watch === watch) this.#pause = undefined;
    };
    void hosted.uploader?.save(frozen).catch(startOver).then(this.#requestStep);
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
        const reason = `It had to be stopped (${item.ordered.cause}), and its memory could not be saved. ${RECOVERY}`;
        await this.#hosted.shutDown(new TorporError('guest_unreachable', reason));
        await this.#move(item, { status: 'error', reason });
      } else if (this.#hosted.alive) {
        await this.#hosted.wake();
        const reason = sentence('Its state could not be saved, so it runs on as it was', error);
        await this.#move(item, { status: 'running', reason, deliver: { to: item.checkpoints_wanted, reason } });
      } else {
        await this.#reportLoss(item);
      }
      return undefined;
    }
  }
}
