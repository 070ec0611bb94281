// A sandbox's buckets on its host. The item says what is attached: the proxy reads it for every request, and the guest's
// mounts are brought into line with it whenever the guest wakes or the item changes.

import type { Server } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import { sleep } from '../../shared/async.ts';
import { TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { BUCKET_PROXY_PORT, GATEWAY_ADDRESS } from '../../shared/protocols/guest/addresses.ts';
import type { Mount } from '../../shared/store/disks.ts';
import { dropsMemory, stateOf } from '../../shared/store/sandbox-state.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { listenTcp } from '../connectivity/sockets.ts';
import type { Guest } from '../guest/guest.ts';
import { NetworkNamespace } from '../network/namespace.ts';
import type { Ownership } from '../sandbox/ownership.ts';
import { Copies } from './copies.ts';
import { DiskLink, type LinkServices } from './disk-link.ts';
import { unfinishedWork, unflushedWork, uploadOpenFiles } from './flush.ts';
import { Mounter } from './mounter.ts';
import { BucketProxy } from './proxy.ts';
import { shown, Writes } from './writes.ts';

/** After this a guest takes requests, or a detach is confirmed, while its mounts are still being seen to. */
const WAKE_WAIT_MS = scaled(45 * SECOND_MS);
const APPLY_WAIT_MS = scaled(10 * SECOND_MS);
const PROBLEM_MAX_CHARS = 4000;

async function atMost(waitMs: number, work: Promise<unknown> | undefined): Promise<void> {
  const done = new AbortController();
  await Promise.race([work, sleep(waitMs, done.signal)]).finally(() => done.abort());
}

export class Buckets {
  readonly copies: Copies;
  readonly #host: LinkServices;
  readonly #ownership: Ownership;
  readonly #touch: () => void;
  /** Both by mount id. A link ends when the guest stops, and failed uploads are kept until they are reported. */
  readonly #links = new Map<string, DiskLink>();
  readonly #writes = new Map<string, Writes>();
  #proxy: BucketProxy | undefined;
  #listener: Server | undefined;
  /** There while the guest may run. */
  #namespace: NetworkNamespace | undefined;
  /** There while the guest is awake. */
  #mounter: Mounter | undefined;
  #flushing: Promise<void> | undefined;
  /** Whether a flush has been recorded since the guest last ran. */
  #flushed = false;

  /** `touch` is told of traffic, which keeps a sandbox from an idle pause. */
  constructor(host: LinkServices, ownership: Ownership, touch: () => void) {
    this.copies = new Copies(host);
    this.#host = host;
    this.#ownership = ownership;
    this.#touch = touch;
  }

  /** Comes before a guest runs. While it does, this takes up changes to the item and restarts dead mounts. */
  start(vmPid: number): void {
    this.#flushed = false;
    this.#namespace ??= NetworkNamespace.ofProcess(vmPid);
    this.#review();
    void this.#mounter?.review();
  }

  /** For a guest that has just woken, before it takes requests. A mount that fails says why on the item. */
  async wake(guest: Guest): Promise<void> {
    this.#mounter?.end();
    this.#mounter = new Mounter(guest, this.#ownership, (mount) => {
      this.#review();
      return this.#linkOf(mount).probe(mount.prefix);
    });
    if (this.#mounts.length > 0 || guest.wokeWithMounts) await atMost(WAKE_WAIT_MS, this.#mounter.wake());
  }

  /** Puts the item in force: what it does not list is out of reach at once, and is then unmounted. */
  async apply(): Promise<void> {
    this.#review();
    await atMost(APPLY_WAIT_MS, this.#mounter?.review());
  }

  /**
   * Before a guest stops for good or for long. It never rejects: what it cannot do, it says on the item. `hasRun` is for a
   * guest that may hold writes although it cannot be asked, as one that was adopted and not yet woken.
   */
  flush(hasRun: boolean): Promise<void> {
    this.#flushing ??= this.#flushAll(hasRun)
      .catch((error: unknown) => log.warn('could not record a flush', { sandbox_id: this.#ownership.item.id, error }))
      .finally(() => {
        this.#flushing = undefined;
      });
    return this.#flushing;
  }

  /** Before a detach. Gives what did not reach the bucket, and refuses while something is on its way unless forced. */
  async flushMount(guest: Guest, id: string, force: boolean): Promise<string | undefined> {
    const mounts = this.#mounts.filter((mount) => mount.id === id);
    if (force) await uploadOpenFiles(guest, this.#writable(mounts));
    const unfinished = await unfinishedWork(guest, this.#writable(mounts), { openFiles: true, isEnding: () => true });
    if (unfinished && !force) {
      throw new TorporError('conflict', `${unfinished} The disk stays attached. Try again, or use force.`);
    }
    return this.#report(mounts, unfinished);
  }

  /** Resets every connection while the guest can still hear of it. s3fs makes its request again when it next runs. */
  stop(): void {
    this.#mounter?.end();
    this.#listener?.close();
    this.#namespace?.close();
    this.#proxy?.cutAll();
    for (const link of this.#links.values()) link.close();
    this.#links.clear();
    [this.#namespace, this.#mounter, this.#listener] = [undefined, undefined, undefined];
  }

  get #mounts(): Mount[] {
    return this.#ownership.item.mounts ?? [];
  }

  #linkOf(mount: Mount): DiskLink {
    const link = this.#links.get(mount.id) ?? new DiskLink(this.#host, this.#ownership.item.account_id, mount);
    this.#links.set(mount.id, link);
    return link;
  }

  #writesOf({ id }: Mount): Writes {
    const writes = this.#writes.get(id) ?? new Writes();
    this.#writes.set(id, writes);
    return writes;
  }

  #review(): void {
    this.#proxy?.review();
    const isGone = (id: string): boolean => !this.#mounts.some((mount) => mount.id === id);
    for (const [id, link] of this.#links) if (isGone(id) && this.#links.delete(id)) link.close();
    for (const id of this.#writes.keys()) if (isGone(id)) this.#writes.delete(id);
    if (this.#listener || !this.#namespace || this.#mounts.length === 0) return;
    this.#proxy ??= new BucketProxy({
      mounts: () => this.#mounts,
      use: (mount) => ({ link: this.#linkOf(mount), writes: this.#writesOf(mount) }),
      touch: this.#touch,
    });
    const at = { address: GATEWAY_ADDRESS, port: BUCKET_PROXY_PORT };
    this.#listener = listenTcp(this.#namespace, at, (socket) => this.#proxy?.accept(socket));
  }

  #writable(mounts: Mount[]): (Mount & { writes: Writes })[] {
    return mounts.filter(({ read_only }) => !read_only).map((mount) => ({ ...mount, writes: this.#writesOf(mount) }));
  }

  #report(mounts: Mount[], unfinished: string | undefined): string | undefined {
    const failures = mounts.map(({ id }) => this.#writes.get(id)?.takeFailures());
    return shown([unfinished, ...failures].filter(Boolean).join(' '), PROBLEM_MAX_CHARS) || undefined;
  }

  /** Whether the guest's memory is about to be dropped. A destroy can overtake a pause in the middle of its flush. */
  #isEnding(): boolean {
    return dropsMemory(stateOf(this.#ownership.item));
  }

  async #flushAll(hasRun: boolean): Promise<void> {
    const guest = this.#mounter?.guest;
    if (!guest && this.#flushed) return;
    const mounts = this.#writable(this.#mounts);
    const how = { openFiles: false, isEnding: () => this.#isEnding() };
    if (guest) await uploadOpenFiles(guest, mounts);
    const unfinished = guest && (await unfinishedWork(guest, mounts, how));
    const held = guest || hasRun ? await unflushedWork(guest, mounts) : undefined;
    const { item } = this.#ownership;
    const unflushed = held ? (Object.keys(held).length > 0 ? held : undefined) : item.unflushed;
    // Without a guest to ask, nothing has shown that an earlier problem is over.
    const flush_problem = this.#report(this.#mounts, unfinished) ?? (guest ? undefined : item.flush_problem);
    if (flush_problem !== item.flush_problem || !isDeepStrictEqual(unflushed, item.unflushed)) {
      await this.#ownership.write(() => ({ flush_problem, unflushed }));
    }
    this.#flushed = true;
  }
}
