import { poll } from '../../shared/async.ts';
import { messageOf, TorporError } from '../../shared/errors.ts';
import { IDLE_CAUSE, SHUTDOWN_CAUSE } from '../../shared/lifecycle.ts';
import { log } from '../../shared/log.ts';
import type { SandboxEdit } from '../../shared/store/sandbox-edit.ts';
import type { Cause, SandboxItem } from '../../shared/store/sandbox-item.ts';
import { isDiskLoss } from '../../shared/system/local-file.ts';
import { Stopwatch } from '../../shared/time.ts';
import type { Host } from '../host.ts';
import { LeaseLapsed } from '../lease.ts';
import { type HostedSandbox, PAUSED } from './hosted-sandbox.ts';
import { NotOwner } from './ownership.ts';
import { rescueDisk } from './rescue.ts';
import type { Captured } from './uploader.ts';

const REASON_MAX_CHARS = 1000;
/** A call whose answer a client already has may take a moment longer to end here. */
const CALLS_END_WITHIN_MS = 1000;
const RECOVERY =
  'Resume it with {"cold": true} to boot its newest disk, or without to go back to last_durable_at and lose later work.';
const DISK_LOST = 'Resume it without "cold" to go back to last_durable_at and lose later work.';
const DISK_GONE = 'Its host no longer has its disk. Any resume goes back to last_durable_at and loses later work.';

/** Errors that say nothing about the sandbox: the step is simply taken again, or not at all. */
function rethrowIfOurs(error: unknown): void {
  if (error instanceof LeaseLapsed || error instanceof NotOwner) throw error;
}

/** Whether a pause was ordered by the platform, which cannot let the guest run on. */
function mustStop({ actor, cause }: Cause): boolean {
  return actor === 'meter' || actor === 'drain' || cause === SHUTDOWN_CAUSE;
}

function sentence(what: string, error: unknown): string {
  return `${what}: ${messageOf(error).slice(0, REASON_MAX_CHARS).replace(/\.$/, '')}.`;
}

/** Timings that begin when the order was stored. */
function stopwatchFor(item: SandboxItem): Stopwatch {
  const watch = new Stopwatch();
  watch.phases.queue = Math.max(0, Date.now() - item.updated_at);
  return watch;
}

/** Closes the difference between what a sandbox's item says and what is on this host, one step a call. */
export class Reconciler {
  readonly #host: Host;
  readonly #hosted: HostedSandbox;
  readonly #requestStep: () => void;
  /** The pause under way: its capture, whose upload runs beside later steps, and its timings. */
  #pause: { captureId: number; watch: Stopwatch } | undefined;
  /** Wanted checkpoints whose capture is on its way to the bucket. */
  readonly #captured = new Set<string>();

  constructor(host: Host, hosted: HostedSandbox, requestStep: () => void) {
    this.#host = host;
    this.#hosted = hosted;
    this.#requestStep = requestStep;
  }

  async step(): Promise<void> {
    const { url } = this.#host;
    const item = await this.#hosted.ownership.write(({ owner }) =>
      owner && owner.url !== url ? { owner: { ...owner, url } } : undefined,
    );
    switch (item.status) {
      case 'forking':
        // Its room is reserved, and its snapshot is not there yet.
        return;
      case 'creating':
      case 'resuming':
        return item.rollback ? this.#rollBack(item, item.rollback) : this.#start(item);
      case 'running':
        return this.#keepRunning(item);
      case 'pausing':
        return this.#advancePause(item);
      case 'error':
        return this.#tendError(item);
      case 'destroying':
        await this.#hosted.flushBuckets();
        await this.#hosted.discard(new TorporError('wrong_state', 'The sandbox was destroyed.'));
        return this.#move(item, { status: 'destroyed' });
      default:
        throw new Error(`A sandbox that is ${item.status} cannot have an owner.`);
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

  async #start(item: SandboxItem): Promise<void> {
    const hosted = this.#hosted;
    if (
      item.unsaved &&
      item.frozen &&
      !item.cold &&
      !hosted.alive &&
      (await hosted.hasCapture(item.frozen.capture_id))
    ) {
      // The VM is gone, but the capture of its pause is whole.
      await (this.#pause?.captureId === item.frozen.capture_id
        ? hosted.uploader?.settled()
        : hosted.uploader?.save(item.frozen));
      this.#pause = undefined;
      return this.#requestStep();
    }
    if (item.unsaved && !(item.cold ? hosted.uploader : hosted.alive)) return this.#reportDeath(item);
    const watch = stopwatchFor(item);
    const hadWork = hosted.uploader !== undefined && (item.cold || item.unsaved);
    const bootsSaved = item.cold ? !hosted.uploader : !hosted.alive && item.saved?.disk_only;
    let facts: SandboxEdit;
    try {
      if (item.cold) await hosted.boot(watch);
      else if (!hosted.alive) await hosted.restore(watch);
      await hosted.wake(watch);
      // An agent that answers after this is noticed by the next step, which grows the disk again.
      facts = this.#guestFacts();
      await this.#growDisk();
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

  /** What the item says about a running guest. */
  #guestFacts(): Pick<SandboxEdit, 'agent_silent' | 'vm_compatibility_key' | 'save_problem'> {
    const { isAgentSilent, machine, uploader, autosave, ownership } = this.#hosted;
    const failure = ownership.item.checkpoint_interval_seconds > 0 && (uploader?.loss ?? autosave.failure);
    return {
      agent_silent: isAgentSilent || undefined,
      vm_compatibility_key: machine?.vm.compatibilityKey,
      save_problem: failure ? sentence('Its background checkpoints are failing', failure) : undefined,
    };
  }

  async #tendError(item: SandboxItem): Promise<void> {
    const { ownership, alive } = this.#hosted;
    if (item.interrupted === 'running' && !alive) return this.#reportDeath(item);
    if (item.interrupted) {
      // The sweeper gave this host up for lost, and nobody has claimed the sandbox since.
      const ordered = { actor: 'host', cause: 'host returned' };
      return this.#move(item, { status: item.interrupted, cold: item.cold, leaving: item.leaving, ordered });
    }
    if (!item.leaving) return;
    const outcome = await rescueDisk(this.#host, this.#hosted).then(
      (rescued): SandboxEdit => ({ rescued }),
      (error: unknown): SandboxEdit => {
        // Trying again would hold up the drain for ever.
        if (!isDiskLoss(error)) throw error;
        return { reason: `${sentence('Its disk could not be saved', error)} ${DISK_GONE}` };
      },
    );
    await ownership.write(({ status, leaving }) =>
      status === 'error' && leaving ? { ...outcome, leaving: undefined, owner: undefined } : undefined,
    );
  }

  /** Saves the present state for the checkpoints that wait for it, and only then drops it. */
  async #rollBack(item: SandboxItem, { saved, shared }: NonNullable<SandboxItem['rollback']>): Promise<void> {
    const { ownership, uploader, alive } = this.#hosted;
    const rolledBack = new TorporError('wrong_state', 'The sandbox was rolled back.');
    if (item.unsaved) {
      if (!uploader || !alive) return this.#reportDeath(item);
      const frozen = await this.#stopAndCapture(item, new Stopwatch(), rolledBack);
      if (!frozen) return;
      await ownership.write(({ rollback }) => rollback && { frozen });
      await uploader.save(frozen);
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

  async #keepRunning(item: SandboxItem): Promise<void> {
    const hosted = this.#hosted;
    const { ownership } = hosted;
    if (!hosted.alive) return this.#reportDeath(item);
    await hosted.wake();
    if (!item.run) ownership.guestStarted();
    const facts = this.#guestFacts();
    if (item.disk_grown === false || (item.agent_silent && !facts.agent_silent)) await this.#growDisk();
    const names = Object.keys(facts) as (keyof typeof facts)[];
    await ownership.write((newest) => (names.some((name) => newest[name] !== facts[name]) ? facts : undefined));
    await this.#checkpoint(item);
    await this.#pauseIfIdle(item);
  }

  /** Pauses a guest whose idle timer has run out, or that its last client has left. */
  async #pauseIfIdle({ pause_when_idle: asked }: SandboxItem): Promise<void> {
    const hosted = this.#hosted;
    const { clients } = hosted.gate;
    if (asked && !asked.waiting) {
      await poll(() => clients.haveLeft(asked.client_id) || undefined, { timeoutMs: CALLS_END_WITHIN_MS });
    }
    const pause = (order: Pick<SandboxEdit, 'ordered' | 'request_id'>): SandboxEdit => {
      // From the check until the write, no call gets in. One that is turned away wakes the sandbox again.
      hosted.gate.bar();
      this.#requestStep();
      return { status: 'pausing', ...order };
    };
    await hosted.ownership.write(({ status, pause_when_idle: wanted }) => {
      if (status !== 'running') return undefined;
      if (wanted && (wanted.waiting ? hosted.isDeserted : clients.haveLeft(wanted.client_id))) {
        return pause({ ordered: { actor: wanted.actor, cause: IDLE_CAUSE }, request_id: wanted.request_id });
      }
      if (hosted.isIdle) return pause({ ordered: { actor: 'host', cause: IDLE_CAUSE }, request_id: undefined });
      const hasWaited = wanted && !wanted.waiting && wanted.request_id === asked?.request_id;
      return hasWaited ? { pause_when_idle: { ...wanted, waiting: true } } : undefined;
    });
  }

  /** A guest that will not grow its file system, a damaged one for instance, still has to be able to run. */
  async #growDisk(): Promise<void> {
    const { ownership } = this.#hosted;
    const wantedMib = ownership.item.disk_mib;
    let disk_problem: string | undefined;
    await this.#hosted.growDisk().catch((error: unknown) => {
      rethrowIfOurs(error);
      if (!this.#hosted.alive) throw error;
      disk_problem = sentence('Its disk has the new size, but its file system could not be grown', error);
    });
    await ownership.write((item) => {
      const isNews = item.disk_grown === false || item.disk_problem !== disk_problem;
      return isNews && item.disk_mib === wantedMib ? { disk_grown: undefined, disk_problem } : undefined;
    });
  }

  /** One freeze serves every checkpoint that is waiting. The guest runs on while it is uploaded. */
  async #checkpoint(item: SandboxItem): Promise<void> {
    const { ownership, uploader } = this.#hosted;
    const to = item.checkpoints_wanted.filter((id) => !this.#captured.has(id));
    if (to.length === 0 || !uploader) return;
    const watch = stopwatchFor(item);
    try {
      const captured = await this.#hosted.snapshot(watch);
      for (const id of to) this.#captured.add(id);
      const forget = (): void => {
        for (const id of to) this.#captured.delete(id);
      };
      const outcome = (): SandboxEdit => {
        watch.lap('upload');
        return { deliver: { to }, timings_ms: watch.phases };
      };
      void uploader.save(captured, { also: outcome }).catch(this.#requestStep).finally(forget);
    } catch (error) {
      rethrowIfOurs(error);
      log.warn('a checkpoint could not be taken', { sandbox_id: item.id, error });
      await ownership.write(() => ({ deliver: { to, reason: sentence('The guest could not be saved', error) } }));
      this.#requestStep();
    }
  }

  async #reportDeath(item: SandboxItem): Promise<void> {
    const why = messageOf(await this.#causeOf(this.#hosted.machine?.death ?? 'Its VM ended while its host was away.'));
    await this.#hosted.dropMachine(why);
    const ordered = { actor: 'host', cause: 'VM ended' };
    const left = this.#hosted.uploader
      ? { reason: `${why} ${RECOVERY}` }
      : { reason: `${why} ${DISK_GONE}`, unsaved: false };
    await this.#move(item, { status: 'error', frozen: undefined, interrupted: undefined, ordered, ...left });
  }

  async #advancePause(item: SandboxItem): Promise<void> {
    const hosted = this.#hosted;
    if (!item.unsaved) {
      const watch = this.#pause?.watch;
      watch?.lap('upload');
      await hosted.discard(PAUSED);
      watch?.lap('release');
      return this.#move(item, { status: 'paused', owner: undefined, timings_ms: watch?.phases });
    }
    if (item.frozen && item.frozen.capture_id === this.#pause?.captureId) return;
    // An earlier agent's capture counts only if it reached the local disk before whatever ended that agent.
    const inherited = item.frozen && (await hosted.hasCapture(item.frozen.capture_id)) ? item.frozen : undefined;
    if (!hosted.uploader || !(inherited || hosted.alive)) return this.#reportDeath(item);

    const watch = stopwatchFor(item);
    const frozen = inherited ?? (await this.#stopAndCapture(item, watch, PAUSED));
    if (!frozen) return;
    await hosted.ownership.write(({ status }) => (status === 'pausing' ? { frozen } : undefined));
    this.#pause = { captureId: frozen.capture_id, watch };
    // It fails only when the sandbox or the capture is lost, and the next step finds out which.
    const startOver = (): void => {
      if (this.#pause?.watch === watch) this.#pause = undefined;
    };
    void hosted.uploader.save(frozen).catch(startOver).then(this.#requestStep);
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
        // It can never be saved, so the order would be repeated for ever. Its disk and its last good snapshot current.
        const reason = `It had to be stopped (${item.ordered.cause}), and its memory could not be saved. ${RECOVERY}`;
        await this.#hosted.shutDown(new TorporError('guest_unreachable', reason));
        await this.#move(item, { status: 'error', reason });
      } else if (this.#hosted.alive) {
        await this.#hosted.wake();
        const reason = sentence('Its state could not be saved, so it runs on as it was', error);
        await this.#move(item, { status: 'running', reason, deliver: { to: item.checkpoints_wanted, reason } });
      } else {
        await this.#reportDeath(item);
      }
      return undefined;
    }
  }
}
