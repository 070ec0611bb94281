import { randomBytes } from 'node:crypto';
import { mkdir, readdir } from 'node:fs/promises';
import { basename, join, resolve } from 'node:path';
import { log } from '../../shared/log.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { Cgroup, type CgroupPaths, CONTROLLERS, enableControllers, findCgroupParents } from '../system/cgroup.ts';
import { Jail, removeJail } from './jail.ts';
import { readJailRecord, type VmRecord } from './jail-record.ts';

export interface HostPaths {
  /** Short, and unique among the host agents on this machine: letters, digits, dashes and underscores. */
  hostKey: string;
  /** Keeps the VMs' records and chroots. */
  stateDir: string;
  /** Keeps the VMs' sockets, so its path must be short. */
  runDir: string;
}

const SPARE_JAILS = 2;
/** Refilling waits this long, so that it does not compete with the VM that has just started. */
const REFILL_DELAY_MS = 2 * SECOND_MS;
/** Leaves room for a jail's folder and socket within the 107 bytes of a socket address. */
const MAX_RUN_DIR_BYTES = 80;

/** Makes one host agent's jails, keeps a few ready, and finds those of its predecessor. */
export class JailPool {
  readonly #hostKey: string;
  readonly #jailsDir: string;
  readonly #runDir: string;
  readonly #cgroupParents: CgroupPaths;
  readonly #spares: Promise<Jail | undefined>[] = [];
  /** The jails that this object has made or adopted, and not yet seen destroyed. */
  readonly #known = new Set<string>();
  #refillTimer: NodeJS.Timeout | undefined;
  #closed = false;

  private constructor({ hostKey, stateDir, runDir }: HostPaths) {
    if (!/^[\w-]{1,64}$/.test(hostKey)) throw new Error(`"${hostKey}" cannot be part of a cgroup's name.`);
    if (Buffer.byteLength(runDir) > MAX_RUN_DIR_BYTES) throw new Error(`${runDir} is too long a path for sockets.`);
    this.#hostKey = hostKey;
    this.#jailsDir = resolve(stateDir, 'cells');
    this.#runDir = resolve(runDir);
    this.#cgroupParents = enableControllers(findCgroupParents());
    const missing = CONTROLLERS.filter((controller) => !this.#cgroupParents[controller]);
    if (missing.length > 0) log.warn('VMs run without the limits of some cgroup controllers', { missing });
  }

  static async open(paths: HostPaths): Promise<JailPool> {
    const pool = new JailPool(paths);
    await Promise.all([pool.#jailsDir, pool.#runDir].map((dir) => mkdir(dir, { recursive: true, mode: 0o700 })));
    pool.#refill();
    return pool;
  }

  async take(): Promise<Jail> {
    if (this.#closed) throw new Error('The VMM is closed.');
    this.#refillTimer ??= setTimeout(() => this.#refill(), REFILL_DELAY_MS).unref();
    const spare = await this.#spares.shift();
    if (spare?.alive) return spare;
    if (spare) await this.discard(spare);
    return this.#create();
  }

  async discard(jail: Jail): Promise<void> {
    await jail.destroy();
    this.#known.delete(basename(jail.dir));
  }

  /** The living jails that are not known yet. Dead and half-made ones are removed. */
  async adopt(): Promise<{ jail: Jail; vm: VmRecord }[]> {
    const adopted = [];
    for (const name of await readdir(this.#jailsDir)) {
      const dir = join(this.#jailsDir, name);
      const record = await readJailRecord(dir);
      if (this.#known.has(name)) continue;
      // A copied data folder has records of VMs that belong to the original's host agent.
      const own = record && basename(record.cgroup.unified) === this.#cgroupName(name) ? record : undefined;
      const jail = own && Jail.adopt(dir, own);
      if (jail && own.vm) {
        this.#known.add(name);
        adopted.push({ jail, vm: own.vm });
      } else {
        await removeJail(dir, own).catch((error) => log.warn('could not remove a dead VM', { dir, error }));
      }
    }
    return adopted;
  }

  async close(): Promise<void> {
    this.#closed = true;
    clearTimeout(this.#refillTimer);
    const spares = await Promise.all(this.#spares.splice(0));
    await Promise.all(spares.map((jail) => jail && this.discard(jail)));
  }

  #refill(): void {
    this.#refillTimer = undefined;
    while (this.#spares.length < SPARE_JAILS) {
      // A failure is only logged, because `take` tries again and throws to whoever needs the VM.
      this.#spares.push(this.#create().catch((error) => void log.warn('could not prepare for a VM', { error })));
    }
  }

  #cgroupName(jailName: string): string {
    return `torpor-${this.#hostKey}-${jailName}`;
  }

  async #create(): Promise<Jail> {
    const name = randomBytes(6).toString('hex');
    this.#known.add(name);
    try {
      return await Jail.create(join(this.#jailsDir, name), {
        cgroup: Cgroup.below(this.#cgroupParents, this.#cgroupName(name)).paths,
        socketDir: join(this.#runDir, name),
      });
    } catch (error) {
      this.#known.delete(name);
      throw error;
    }
  }
}
