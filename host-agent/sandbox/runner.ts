import { backoffMs, sleep } from '../../shared/async.ts';
import { TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import type { Order, Outcome } from '../../shared/protocols/host/orders.ts';
import { Serial } from '../../shared/serial.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Host } from '../host.ts';
import { LeaseLapsed } from '../lease.ts';
import { HostedSandbox, type Leftovers } from './hosted-sandbox.ts';
import { Outcomes, type PastEpochs } from './orders.ts';
import { NotOwner } from './ownership.ts';
import { Reconciler } from './reconcile.ts';

const RETRY_FIRST_MS = 100;
const RETRY_MAX_MS = 10 * SECOND_MS;

/** Takes one sandbox's steps. They never overlap, and however many are requested during one, one more follows. */
export class Runner {
  readonly outcomes = new Outcomes();
  readonly #host: Host;
  readonly #id: string;
  readonly #pastEpochs: PastEpochs;
  readonly #onIdle: () => void;
  readonly #turns = new Serial();
  #current: { hosted: HostedSandbox; reconciler: Reconciler } | undefined;
  /** The newest item that has come with an order. */
  #handedOver: SandboxItem | undefined;
  #stepWanted = false;
  #readWanted = false;
  #busy = false;

  /** `onIdle` is called when there is nothing of the sandbox here any more. */
  constructor(host: Host, id: string, pastEpochs: PastEpochs, onIdle: () => void) {
    this.#host = host;
    this.#id = id;
    this.#pastEpochs = pastEpochs;
    this.#onIdle = onIdle;
  }

  get hosted(): HostedSandbox | undefined {
    return this.#current?.hosted;
  }

  get isBusy(): boolean {
    return this.#busy;
  }

  begin(item: SandboxItem, leftovers?: Leftovers): void {
    const carryOn = (): void => void (this.hosted === hosted && this.#wantStep());
    const stepIfCurrent = (): void => {
      this.#readWanted ||= this.hosted === hosted;
      carryOn();
    };
    const hosted = new HostedSandbox(this.#host, item, stepIfCurrent, leftovers);
    hosted.ownership.onNews = (news) => this.outcomes.report(news);
    this.#current = { hosted, reconciler: new Reconciler(this.#host, hosted, this.outcomes, stepIfCurrent, carryOn) };
  }

  /** For when the item may have changed. */
  requestStep(): void {
    this.#readWanted = true;
    this.#wantStep({ readAhead: true });
  }

  /** Requests a step for an order that has come with its item, and gives its outcome. */
  take(order: Order): Promise<Outcome | undefined> {
    const outcome = this.outcomes.of(order);
    if (!this.wasHanded(order.item.generation)) this.#handedOver = order.item;
    // Its notification may have been quicker.
    if (this.hosted) this.outcomes.report(this.hosted.ownership.observe(order.item));
    this.#wantStep();
    return outcome;
  }

  wasHanded(generation: number): boolean {
    return generation <= (this.#handedOver?.generation ?? 0);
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

  #wantStep({ readAhead = false } = {}): void {
    this.#stepWanted = true;
    if (this.#busy) void this.#cutShortIfMoot(readAhead);
    else void this.#run();
  }

  async #run(): Promise<void> {
    this.#busy = true;
    for (let failures = 0; this.#stepWanted; ) {
      this.#stepWanted = false;
      try {
        await this.#turns.run(() => this.#step());
        failures = 0;
      } catch (error) {
        // A write that failed may have landed.
        this.#readWanted = true;
        // Every sandbox takes another step when the lease is back.
        if (error instanceof LeaseLapsed) continue;
        this.#stepWanted = true;
        if (error instanceof NotOwner) continue;
        log.warn('a step failed; retrying', { sandbox_id: this.#id, error });
        await sleep(backoffMs(failures++, RETRY_FIRST_MS, RETRY_MAX_MS));
      }
    }
    this.#busy = false;
    if (this.#current) return;
    this.outcomes.giveUp();
    this.#onIdle();
  }

  async #step(): Promise<void> {
    const leaseId = this.#host.lease.id;
    const atHand = this.#readWanted ? undefined : this.#itemAtHand(leaseId);
    this.#readWanted = false;
    const item = atHand ?? (await getSandbox(this.#host.table, this.#id));
    this.hosted?.ownership.observe(item);
    await this.#leaveIfLost();
    if (!this.#current && item?.owner?.host_id === this.#host.id) this.begin(item);
    this.hosted?.ownership.confirm(leaseId);
    await this.#current?.reconciler.step();
    await this.#leaveIfLost();
  }

  /** An item that is as good as one read under the present lease. */
  #itemAtHand(leaseId: string | undefined): SandboxItem | undefined {
    const ownership = this.hosted?.ownership;
    const handed = this.#handedOver;
    if (handed) ownership?.observe(handed);
    if (ownership?.mayRun) return ownership.item;
    const isNewest = handed !== undefined && (!ownership || (ownership.lost && ownership.item === handed));
    return isNewest && this.#pastEpochs.isStillOwner(handed, leaseId) ? handed : undefined;
  }

  async #leaveIfLost(): Promise<void> {
    if (!this.hosted?.ownership.lost) return;
    this.#pastEpochs.add(this.#id, this.hosted.ownership.epoch);
    await this.hosted.discard(new TorporError('wrong_state', 'The sandbox has left this host.'));
    this.#current = undefined;
  }

  /** A step can wait long on a guest or the bucket. If the sandbox is to go anyway, ending its VM ends that wait. */
  async #cutShortIfMoot(readAhead: boolean): Promise<void> {
    const { hosted } = this;
    if (!hosted) return;
    try {
      const { status } = readAhead ? await hosted.ownership.refresh() : hosted.ownership.item;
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
