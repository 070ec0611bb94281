import { backoffMs, sleep } from '../../shared/async.ts';
import { TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { Serial } from '../../shared/serial.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Host } from '../host.ts';
import { LeaseLapsed } from '../lease.ts';
import { NotOwner } from './ownership.ts';
import { Reconciler } from './reconcile.ts';
import { type Leftovers, Tenancy } from './tenancy.ts';

const RETRY_FIRST_MS = 100;
const RETRY_MAX_MS = 10 * SECOND_MS;

/** Answers one sandbox's doorbell. Steps never overlap, and however many rings come during one, one more follows. */
export class Runner {
  readonly #host: Host;
  readonly #id: string;
  readonly #onIdle: () => void;
  readonly #turns = new Serial();
  #stay: { tenancy: Tenancy; reconciler: Reconciler } | undefined;
  #rung = false;
  #busy = false;

  /** `onIdle` is called when there is nothing of the sandbox here any more. */
  constructor(host: Host, id: string, onIdle: () => void) {
    this.#host = host;
    this.#id = id;
    this.#onIdle = onIdle;
  }

  get tenancy(): Tenancy | undefined {
    return this.#stay?.tenancy;
  }

  get isBusy(): boolean {
    return this.#busy;
  }

  begin(item: SandboxItem, leftovers?: Leftovers): void {
    const ring = (): void => void (this.tenancy === tenancy && this.ring());
    const tenancy = new Tenancy(this.#host, item, ring, leftovers);
    this.#stay = { tenancy, reconciler: new Reconciler(this.#host, tenancy, ring) };
  }

  ring(): void {
    this.#rung = true;
    if (this.#busy) void this.#cutShortIfMoot();
    else void this.#run();
  }

  /** Takes a background checkpoint. A failure costs only this one, and the next step puts it on the item. */
  async autosave(): Promise<void> {
    const { tenancy } = this;
    if (!tenancy) return;
    const { autosave, machine } = tenancy;
    try {
      await autosave.run((work) => this.#turns.run(work));
      if (autosave.failure) this.ring();
      autosave.failure = undefined;
    } catch (error) {
      log.warn('a background checkpoint was not taken', { sandbox_id: this.#id, error });
      // A pause, a reboot or a lapse of the lease that cuts one short is no news about the sandbox.
      if (tenancy.awake && tenancy.machine === machine) autosave.failure = error;
      this.ring();
    }
  }

  async #run(): Promise<void> {
    this.#busy = true;
    for (let failures = 0; this.#rung; ) {
      this.#rung = false;
      try {
        await this.#turns.run(() => this.#step());
        failures = 0;
      } catch (error) {
        // Every sandbox is rung again when the lease is back.
        if (error instanceof LeaseLapsed) continue;
        this.#rung = true;
        if (error instanceof NotOwner) continue;
        log.warn('a step failed; retrying', { sandbox_id: this.#id, error });
        await sleep(backoffMs(failures++, RETRY_FIRST_MS, RETRY_MAX_MS));
      }
    }
    this.#busy = false;
    if (!this.#stay) this.#onIdle();
  }

  async #step(): Promise<void> {
    const leaseId = this.#host.lease.id;
    const item = await getSandbox(this.#host.table, this.#id);
    this.tenancy?.ownership.observe(item);
    await this.#leaveIfLost();
    if (!this.#stay && item?.owner?.host_id === this.#host.id) this.begin(item);
    this.tenancy?.ownership.confirm(leaseId);
    await this.#stay?.reconciler.step();
    await this.#leaveIfLost();
  }

  async #leaveIfLost(): Promise<void> {
    if (!this.tenancy?.ownership.lost) return;
    await this.tenancy.discard(new TorporError('wrong_state', 'The sandbox has left this host.'));
    this.#stay = undefined;
  }

  /** A step can wait long on a guest or the bucket. If the sandbox is to go anyway, ending its VM ends that wait. */
  async #cutShortIfMoot(): Promise<void> {
    const { tenancy } = this;
    if (!tenancy) return;
    try {
      const { status } = await tenancy.ownership.refresh();
      if (status === 'destroying' || tenancy.ownership.lost) {
        if (!tenancy.ownership.lost) await tenancy.flushBuckets();
        await tenancy.discard(new TorporError('wrong_state', 'The sandbox was destroyed, or has left this host.'));
      }
    } catch (error) {
      // The step that follows this one does the same.
      log.warn('could not look ahead at a busy sandbox', { sandbox_id: this.#id, error });
    }
  }
}
