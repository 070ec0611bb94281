import { sleep } from '../../shared/async.ts';
import { messageOf } from '../../shared/errors.ts';
import { scaled } from '../../shared/timeouts.ts';
import { Undo } from '../../shared/undo.ts';
import { MIB } from '../../shared/units.ts';
import type { Backend, Monitor } from './backend.ts';
import type { BootSpec, RestoreSpec, Vm, Vmm, VmSpec } from './driver.ts';
import { FirecrackerMonitor } from './firecracker/monitor.ts';
import type { Jail } from './jail.ts';
import type { JailPool } from './jail-pool.ts';
import type { VmRecord } from './jail-record.ts';
import { JailedVm } from './jailed-vm.ts';
import { QemuMonitor } from './qemu/monitor.ts';

/** Page tables and dirty bitmaps grow with the guest. */
const MEMORY_OVERHEAD_SHARE = 1 / 32;
/** A whole shape may use one CPU beyond its vCPUs, for the VMM's device threads. */
const DEVICE_CPU_PCT = 100;
/** A VMM drops its connection a moment before its last output reaches the console files. */
const LAST_OUTPUT_WAIT_MS = scaled(200);

/** Runs one backend's VMs in jails. */
export class JailedVmm implements Vmm {
  readonly name: Vmm['name'];
  readonly description: string;
  readonly compatibilityKey: string;
  readonly #backend: Backend;
  readonly #pool: JailPool;
  readonly #vms = new Set<JailedVm>();

  constructor(backend: Backend, pool: JailPool) {
    this.name = backend.name;
    this.description = backend.description;
    this.compatibilityKey = backend.compatibilityKey;
    this.#backend = backend;
    this.#pool = pool;
  }

  boot(spec: BootSpec): Promise<Vm> {
    return this.#launch(spec, 'boot', async (jail) => {
      await jail.cgroup.limitCpu(cpuPct(spec));
      return this.#backend.boot(jail, spec);
    });
  }

  restore(spec: RestoreSpec): Promise<Vm> {
    return this.#launch(spec, 'restore', (jail) => this.#backend.restore(jail, spec));
  }

  async adopt(): Promise<Vm[]> {
    return (await this.#pool.adopt()).map(({ jail, vm }) => {
      // The earlier host agent may have used the other driver.
      const monitor =
        vm.vmm === 'qemu' ? new QemuMonitor(jail, vm.memoryBytes) : new FirecrackerMonitor(jail, vm, { adopted: true });
      return this.#track(jail, vm, monitor);
    });
  }

  async close(): Promise<void> {
    for (const vm of this.#vms) vm.release();
    this.#vms.clear();
    await this.#pool.close();
  }

  #launch(spec: VmSpec, origin: VmRecord['origin'], start: (jail: Jail) => Promise<Monitor>): Promise<Vm> {
    return Undo.onFailure(async (undo) => {
      const jail = await this.#pool.take();
      undo.add(() => this.#pool.discard(jail));
      const memoryBytes = spec.memMib * MIB;
      await jail.cgroup.limitMemory(memoryBytes * (1 + MEMORY_OVERHEAD_SHARE) + this.#backend.overheadBytes);
      const monitor = await start(jail).catch(async (cause) => {
        await Promise.race([jail.ended, sleep(LAST_OUTPUT_WAIT_MS)]);
        const message = `${this.name} could not ${origin} VM ${spec.id}: ${messageOf(cause)}`;
        throw new Error(`${message}\n${await jail.consoleTail()}`.trim(), { cause });
      });
      undo.add(() => monitor.close());
      const { name: vmm, compatibilityKey } = this;
      const record = { id: spec.id, pid: jail.pid, vmm, compatibilityKey, memoryBytes, cpuPct: cpuPct(spec), origin };
      await jail.recordVm(record);
      return this.#track(jail, record, monitor);
    });
  }

  #track(jail: Jail, record: VmRecord, monitor: Monitor): Vm {
    const vm = new JailedVm(jail, record, monitor, async () => {
      await this.#pool.discard(jail);
      this.#vms.delete(vm);
    });
    this.#vms.add(vm);
    return vm;
  }
}

function cpuPct(spec: VmSpec): number {
  return spec.cpuQuotaPct ?? spec.vcpu * 100 + DEVICE_CPU_PCT;
}
