import { copyFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import type { ByteRange } from '../../../shared/units.ts';
import { MAX_STATE_BYTES, type Monitor } from '../backend.ts';
import { connectToVmm } from '../control-socket.ts';
import type { SaveTarget } from '../driver.ts';
import { savePrivatePages } from '../guest-memory.ts';
import type { Jail } from '../jail.ts';
import { DISK_NODE, inherited, SAVED_STATE_FILE } from './command.ts';
import { Qmp } from './qmp.ts';

export class QemuMonitor implements Monitor {
  readonly #jail: Jail;
  readonly #memoryBytes: number;
  #qmp: Qmp | undefined;

  constructor(jail: Jail, memoryBytes: number) {
    this.#jail = jail;
    this.#memoryBytes = memoryBytes;
  }

  /** Connects on first use, because an adopted VMM may be frozen. */
  async connection(): Promise<Qmp> {
    if (!this.#qmp || this.#qmp.closed) this.#qmp = await Qmp.negotiate(await connectToVmm(this.#jail));
    return this.#qmp;
  }

  async stop(): Promise<void> {
    await this.#execute('stop');
  }

  async start(): Promise<void> {
    await this.#execute('cont');
  }

  async save(target: SaveTarget): Promise<ByteRange[]> {
    const status = (await this.#execute('query-status')) as { running: boolean };
    if (status.running) throw new Error('A VM must be stopped before it is saved.');
    // The command needs no Xen. It writes a migration stream without RAM, and `live` would give up the drives.
    await this.#execute('xen-save-devices-state', { filename: inherited('savedState'), live: false });
    const statePath = join(this.#jail.dir, SAVED_STATE_FILE);
    if ((await stat(statePath)).size > MAX_STATE_BYTES) throw new Error("QEMU's device state is too large.");
    await copyFile(statePath, target.statePath);
    return savePrivatePages(this.#jail.pid, this.#memoryBytes, target.memoryPath);
  }

  /** Each save has every page written since QEMU started, so there is nothing to forget. */
  confirmSave(): void {}

  async growDisk(bytes: number): Promise<void> {
    await this.#execute('block_resize', { 'node-name': DISK_NODE, size: bytes });
  }

  close(): void {
    this.#qmp?.close();
  }

  async #execute(command: string, parameters?: object): Promise<unknown> {
    return (await this.connection()).execute(command, parameters);
  }
}
