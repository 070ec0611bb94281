import { backoffMs, sleep } from '../../shared/async.ts';
import { TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { Serial } from '../../shared/serial.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Host } from '../host.ts';
import { LeaseLapsed } from '../lease.ts';
import { HostedSandbox, type Leftovers } from './hosted-sandbox.ts';
import { NotOwner } from './ownership.ts';
import { Reconciler } from './reconcile.ts';

const RETRY_FIRST_MS = 100;
const RETRY_MAX_MS = 10 * SECOND_MS;

/** Takes one sandbox's steps. They never overlap, and however many are requested during one, one more follows. */
export class Runner {
  readonly #host: Host;
  readonly #id: string;
  readonly #onIdle: () => void;
  readonly #turns = new Serial();
  #current: { hosted: HostedSandbox; reconciler: Reconciler } | undefined;
  #stepWanted = false;
  #busy = false;

  /** `onIdle` is called when there is nothing of the sandbox here any more. */
  constructor(host: Host, id: string, onIdle: () => void) {
    this.#host = host;
    this.#id = id;
    this.#onIdle = onIdle;
  }

  get hosted(): HostedSandbox | undefined {
    return this.#current?.hosted;
  }

  get isBusy(): boolean {
    return this.#busy;
  }

  begin(item: SandboxItem, leftovers?: Leftovers): void {
    const stepIfCurrent = (): void => void (this.hosted === hosted && this.requestStep());
    const hosted = new HostedSandbox(this.#host, item, stepIfCurrent, leftovers);
    this.#current = { hosted, reconciler: new Reconciler(this.#host, hosted, stepIfCurrent) };
  }

  requestStep(): void {
    this.#stepWanted = true;
    if (this.#busy) void this.#cutShortIfMoot();
    else void this.#run();
  }

  /** Takes a background checkpoint. A failure costs only this one, and the next step puts it on the item. */
  async autosave(): Promise<void> {
    const { hosted } = this;
    if (!hosted) return;
    const { autosave, machine } = hosted;
    try {
      await autosave.run((work) => this.#turns.run(work));
      if (autosave.failure) this.requestStep();
      autosave.failure = undefined;
    } catch (error) {
      log.warn('a background checkpoint was not taken', { sandbox_id: this.#id, error });
      // A pause, a reboot or a lapse of the lease that cuts one short is no news about the sandbox.
      if (hosted.awake && hosted.machine === machine) autosave.failure = error;
      this.requestStep();
    }
  }

  async #run(): Promise<void> {
    this.#busy = true;
    for (let failures = 0; this.#stepWanted; ) {
      this.#stepWanted = false;
      try {
        await this.#turns.run(() => this.#step());
        failures = 0;
      } catch (error) {
        // Every sandbox takes another step when the lease is back.
        if (error instanceof LeaseLapsed) continue;
        this.#stepWanted = true;
        if (error instanceof NotOwner) continue;
        log.warn('a step failed; retrying', { sandbox_id: this.#id, error });
        await sleep(backoffMs(failures++, RETRY_FIRST_MS, RETRY_MAX_MS));
      }
    }
    this.#busy = false;
    if (!this.#current) this.#onIdle();
  }

  async #step(): Promise<void> {
    const leaseId = this.#host.lease.id;
    const item = await getSandbox(this.#host.table, this.#id);
    this.hosted?.ownership.observe(item);
    await this.#leaveIfLost();
    if (!this.#current && item?.owner?.host_id === this.#host.id) this.begin(item);
    this.hosted?.ownership.confirm(leaseId);
    await this.#current?.reconciler.step();
    await this.#leaveIfLost();
  }

  async #leaveIfLost(): Promise<void> {
    if (!this.hosted?.ownership.lost) return;
    await this.hosted.discard(new TorporError('wrong_state', 'The sandbox has left this host.'));
    this.#current = undefined;
  }

  /** A step can wait long on a guest or the bucket. If the sandbox is to go anyway, ending its VM ends that wait. */
  async #cutShortIfMoot(): Promise<void> {
    const { hosted } = this;
    if (!hosted) return;
    try {
      const { status } = await hosted.ownership.refresh();
      if (status === 'destroying' || hosted.ownership.lost) {
        if (!hosted.ownership.lost) await hosted.flushBuckets();
        await hosted.discard(new TorporError('wrong_state', 'The sandbox was destroyed, or has left this host.'));
      }
    } catch (error) {
      // The step that follows this one does the same.
      log.warn('could not look ahead at a busy sandbox', { sandbox_id: this.#id, error });
    }
  }
}
