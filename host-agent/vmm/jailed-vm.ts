import { readFile } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { log } from '../../shared/log.ts';
import { Serial } from '../../shared/serial.ts';
import { type ByteRange, PAGE_BYTES } from '../../shared/units.ts';
import type { Monitor } from './backend.ts';
import type { SaveTarget, Vm } from './driver.ts';
import { mappedPages } from './guest-memory.ts';
import type { Jail } from './jail.ts';
import type { VmRecord } from './jail-record.ts';

/** As at nice 10. With much less, a boot on a busy machine would run into its time limit. */
const BACKGROUND_CPU_WEIGHT = 10;

/** A VM of either driver: a VMM in a jail. */
export class JailedVm implements Vm {
  readonly id: string;
  readonly pid: number;
  readonly cgroup: string;
  readonly compatibilityKey: string;
  readonly exited: Promise<string>;
  readonly #jail: Jail;
  readonly #record: VmRecord;
  readonly #monitor: Monitor;
  readonly #discard: () => Promise<void>;
  readonly #turns = new Serial();
  readonly #priorityWrites = new Serial();
  #destroyed = false;

  constructor(jail: Jail, record: VmRecord, monitor: Monitor, discard: () => Promise<void>) {
    this.id = record.id;
    this.pid = record.pid;
    this.cgroup = jail.cgroup.paths.unified;
    this.compatibilityKey = record.compatibilityKey;
    this.#jail = jail;
    this.#record = record;
    this.#monitor = monitor;
    this.#discard = discard;
    this.exited = jail.ended.then((how) => this.#explainExit(how));
  }

  async connect(port: number): Promise<Socket> {
    if (this.#destroyed) throw new Error(`VM ${this.id} was destroyed.`);
    return this.#jail.network.connectToGuest(port);
  }

  stop(): Promise<void> {
    return this.#turns.run(async () => {
      await this.#monitor.stop();
      // The quota is the guest's. Saving should not be slower for a small shape.
      await this.#jail.cgroup.limitCpu(undefined);
    });
  }

  start(): Promise<void> {
    return this.#turns.run(async () => {
      await this.#jail.cgroup.limitCpu(this.#record.cpuPct);
      await this.#monitor.start();
    });
  }

  save(target: SaveTarget, keep?: (ranges: ByteRange[]) => Promise<void>): Promise<ByteRange[]> {
    return this.#turns.run(async () => {
      const ranges = await this.#monitor.save(target);
      await keep?.(ranges);
      this.#monitor.confirmSave();
      return ranges;
    });
  }

  growDisk(bytes: number): Promise<void> {
    return this.#turns.run(() => this.#monitor.growDisk(bytes));
  }

  async touchedMemory(): Promise<ByteRange[]> {
    return this.#record.origin === 'boot' ? [] : mappedPages(this.pid, this.#record.memoryBytes);
  }

  setFrozen(frozen: boolean): Promise<void> {
    return this.#jail.cgroup.setFrozen(frozen);
  }

  setBackground(isBackground: boolean): Promise<void> {
    return this.#priorityWrites.run(() => this.#jail.cgroup.setCpuWeight(isBackground ? BACKGROUND_CPU_WEIGHT : 100));
  }

  async usage(): Promise<{ cpuUsec: number; memoryBytes: number }> {
    const { cgroup } = this.#jail;
    const [cpuUsec, charged] = await Promise.all([cgroup.cpuUsec(), cgroup.memoryBytes()]);
    return { cpuUsec, memoryBytes: charged ?? (await this.#residentBytes()) };
  }

  consoleTail(): Promise<string> {
    return this.#jail.consoleTail();
  }

  async destroy(): Promise<void> {
    this.#destroyed = true;
    this.#monitor.close();
    await this.#discard();
  }

  /** Lets go of the VM and leaves it running, for the next host agent to adopt. */
  release(): void {
    this.#monitor.close();
    this.#jail.release();
  }

  async #residentBytes(): Promise<number> {
    return Number((await readFile(`/proc/${this.pid}/statm`, 'utf8')).split(' ')[1]) * PAGE_BYTES;
  }

  async #explainExit(how: string): Promise<string> {
    if (this.#destroyed) return 'The VM was destroyed.';
    const consoleText = await this.consoleTail();
    const panic = /Kernel panic - not syncing: (.{1,200})/.exec(consoleText)?.[1];
    if (panic) {
      log.warn("a guest's kernel panicked", { vm: this.id, console: consoleText });
      return `The guest's kernel panicked: ${panic.replace(/\.$/, '')}.`;
    }
    return how === 'exited with code 0' ? 'The guest shut down or rebooted itself.' : `The VMM ${how}.`;
  }
}
