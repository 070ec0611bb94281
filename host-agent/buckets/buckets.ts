// A sandbox's buckets on its host. The item says what is attached: the proxy reads it for every request, and the guest's
// mounts are brought into line with it whenever the guest wakes or the item changes.

import type { Server } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import { listenTcp } from '../../gateway/index.ts';
import { sleep } from '../../shared/async.ts';
import { TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { BUCKET_PROXY_PORT, GATEWAY_ADDRESS } from '../../shared/protocols/guest/addresses.ts';
import type { Mount } from '../../shared/store/disks.ts';
import { dropsMemory, stateOf } from '../../shared/store/sandbox-state.ts';
import { NetworkNamespace } from '../../shared/system/network-namespace.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Guest } from '../guest/guest.ts';
import type { Ownership } from '../sandbox/ownership.ts';
import { BucketClient, type ClientServices } from './bucket-client.ts';
import { Copies } from './copies.ts';
import { unfinishedWork, unflushedWork, uploadOpenFiles } from './flush.ts';
import { Mounter } from './mounter.ts';
import { BucketProxy } from './proxy.ts';
import { sanitize, UploadTracker } from './upload-tracker.ts';

/** After these waits, a guest takes requests or a detach is confirmed even though its mounts are still changing. */
const WAKE_WAIT_MS = scaled(45 * SECOND_MS);
const APPLY_WAIT_MS = scaled(10 * SECOND_MS);
const PROBLEM_MAX_CHARS = 4000;

async function waitAtMost(waitMs: number, work: Promise<unknown> | undefined): Promise<void> {
  const done = new AbortController();
  await Promise.race([work, sleep(waitMs, done.signal)]).finally(() => done.abort());
}

export class Buckets {
  readonly copies: Copies;
  readonly #host: ClientServices;
  readonly #ownership: Ownership;
  readonly #touch: () => void;
  /** Both by mount id. A client closes when the guest stops, and failed uploads are kept until they are reported. */
  readonly #clients = new Map<string, BucketClient>();
  readonly #writes = new Map<string, UploadTracker>();
  #proxy: BucketProxy | undefined;
  #listener: Server | undefined;
  /** Set while the guest may run. */
  #namespace: NetworkNamespace | undefined;
  /** Set while the guest is awake. */
  #mounter: Mounter | undefined;
  #flushing: Promise<void> | undefined;
  /** Whether a flush has been recorded since the guest last ran. */
  #flushed = false;

  /** `touch` is called on traffic, which keeps the sandbox from an idle pause. */
  constructor(host: ClientServices, ownership: Ownership, touch: () => void) {
    this.copies = new Copies(host);
    this.#host = host;
    this.#ownership = ownership;
    this.#touch = touch;
  }

  /** Call before the guest runs. Calling it again applies changes to the item and restarts dead mounts. */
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
      return this.#clientOf(mount).probe(mount.prefix);
    });
    if (this.#mounts.length > 0 || guest.wokeWithMounts) await waitAtMost(WAKE_WAIT_MS, this.#mounter.wake());
  }

  /** Applies the item's list of mounts. A mount that is not listed loses access at once, and is then unmounted. */
  async apply(): Promise<void> {
    this.#review();
    await waitAtMost(APPLY_WAIT_MS, this.#mounter?.review());
  }

  /**
   * Flushes the mounts before a guest is paused or destroyed. It never rejects: failures are recorded on the item. Set
   * `hasRun` for a guest that may hold writes but cannot be asked, such as one that was adopted and not yet woken.
   */
  flush(hasRun: boolean): Promise<void> {
    this.#flushing ??= this.#flushAll(hasRun)
      .catch((error: unknown) => log.warn('could not record a flush', { sandbox_id: this.#ownership.item.id, error }))
      .finally(() => {
        this.#flushing = undefined;
      });
    return this.#flushing;
  }

  /**
   * Flushes one mount before a detach, and describes what did not reach the bucket. Unless forced, it refuses while
   * writes are in progress.
   */
  async flushMount(guest: Guest, id: string, force: boolean): Promise<string | undefined> {
    const mounts = this.#mounts.filter((mount) => mount.id === id);
    if (force) await uploadOpenFiles(guest, this.#writable(mounts));
    const unfinished = await unfinishedWork(guest, this.#writable(mounts), { openFiles: true, isEnding: () => true });
    if (unfinished && !force) {
      throw new TorporError('conflict', `${unfinished} The disk stays attached. Try again, or use force.`);
    }
    return this.#report(mounts, unfinished);
  }

  /** Resets every connection while the guest still runs and sees the reset. s3fs then retries when it next runs. */
  stop(): void {
    this.#mounter?.end();
    this.#listener?.close();
    this.#namespace?.close();
    this.#proxy?.cutAll();
    for (const client of this.#clients.values()) client.close();
    this.#clients.clear();
    [this.#namespace, this.#mounter, this.#listener] = [undefined, undefined, undefined];
  }

  get #mounts(): Mount[] {
    return this.#ownership.item.mounts ?? [];
  }

  #clientOf(mount: Mount): BucketClient {
    const client = this.#clients.get(mount.id) ?? new BucketClient(this.#host, this.#ownership.item.account_id, mount);
    this.#clients.set(mount.id, client);
    return client;
  }

  #writesOf({ id }: Mount): UploadTracker {
    const writes = this.#writes.get(id) ?? new UploadTracker();
    this.#writes.set(id, writes);
    return writes;
  }

  #review(): void {
    this.#proxy?.review();
    const isGone = (id: string): boolean => !this.#mounts.some((mount) => mount.id === id);
    for (const [id, client] of this.#clients) if (isGone(id) && this.#clients.delete(id)) client.close();
    for (const id of this.#writes.keys()) if (isGone(id)) this.#writes.delete(id);
    if (this.#listener || !this.#namespace || this.#mounts.length === 0) return;
    this.#proxy ??= new BucketProxy({
      mounts: () => this.#mounts,
      use: (mount) => ({ client: this.#clientOf(mount), writes: this.#writesOf(mount) }),
      touch: this.#touch,
    });
    const at = { address: GATEWAY_ADDRESS, port: BUCKET_PROXY_PORT };
    this.#listener = listenTcp(this.#namespace, at, (socket) => this.#proxy?.accept(socket));
  }

  #writable(mounts: Mount[]): (Mount & { writes: UploadTracker })[] {
    return mounts.filter(({ read_only }) => !read_only).map((mount) => ({ ...mount, writes: this.#writesOf(mount) }));
  }

  #report(mounts: Mount[], unfinished: string | undefined): string | undefined {
    const failures = mounts.map(({ id }) => this.#writes.get(id)?.takeFailures());
    return sanitize([unfinished, ...failures].filter(Boolean).join(' '), PROBLEM_MAX_CHARS) || undefined;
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
    // An earlier problem stays on the item unless the guest could be asked again.
    const flush_problem = this.#report(this.#mounts, unfinished) ?? (guest ? undefined : item.flush_problem);
    if (flush_problem !== item.flush_problem || !isDeepStrictEqual(unflushed, item.unflushed)) {
      await this.#ownership.write(() => ({ flush_problem, unflushed }));
    }
    this.#flushed = true;
  }
}
