import type { IncomingMessage } from 'node:http';
import { sleep } from '../../shared/async.ts';
import { accepted, StoreRefusal } from '../../shared/buckets/answers.ts';
import { dialLocally } from '../../shared/buckets/local.ts';
import { probe } from '../../shared/buckets/probe.ts';
import { assumeRole, ROLE_SESSION_SECONDS } from '../../shared/buckets/roles.ts';
import { Store, type StoreKeys, type StoreRequest } from '../../shared/buckets/store.ts';
import { hasCode, TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { type DiskFolder, type DiskItem, getDisk } from '../../shared/store/disks.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Host } from '../host.ts';

export type ClientServices = Pick<Host, 'table' | 'secrets' | 'uplink'>;

/** Keys that were replaced are in use for at most this long. */
const FRESH_MS = 10 * SECOND_MS;
/** Each refused request reads the keys from the table again, so this limits how often a guest can cause that. */
const READS_APART_MS = 200;
const ROLE_RENEW_MS = (ROLE_SESSION_SECONDS / 2) * SECOND_MS;

/** The bucket has been unregistered, or the host can no longer get its keys. */
export class BucketAccessLost extends TorporError {}

interface Session {
  disk: DiskItem;
  store: Store;
  keys: StoreKeys;
  keysAt: number;
}

/**
 * A host's client for one registered bucket (a *disk* in the API), with its newest credentials. They are in clear only
 * here, in memory.
 */
export class BucketClient {
  readonly #host: ClientServices;
  readonly #diskId: string;
  readonly #find: () => Promise<DiskItem | undefined>;
  #session: Session | undefined;
  #reading: Promise<Session> | undefined;
  #readAt = Number.NEGATIVE_INFINITY;

  constructor(host: ClientServices, accountId: string, disk: Pick<DiskFolder, 'disk_id' | 'name'>) {
    this.#host = host;
    this.#diskId = disk.disk_id;
    this.#find = () => getDisk(host.table, accountId, disk);
  }

  /** Gives a successful answer unread, or throws: a `StoreRefusal` if the store said no. */
  async send(request: StoreRequest): Promise<IncomingMessage> {
    const used = await this.#current();
    try {
      return await used.store.send(used.keys, request).then(accepted);
    } catch (error) {
      // A store that refuses an upload may just hang up.
      const mayBeKeys = error instanceof StoreRefusal ? [401, 403].includes(error.status) : !request.signal.aborted;
      const newest = mayBeKeys ? await this.#read() : used;
      if (newest.keys === used.keys) throw error;
      if (request.body && !Buffer.isBuffer(request.body)) throw new Error('the keys were replaced during an upload');
      return newest.store.send(newest.keys, request).then(accepted);
    }
  }

  async probe(prefix: string): Promise<void> {
    await probe((await this.#current()).disk.config, prefix, (request) => this.send(request));
  }

  close(): void {
    this.#session?.store.close();
  }

  async #current(): Promise<Session> {
    return this.#session && performance.now() - this.#readAt < FRESH_MS ? this.#session : this.#read();
  }

  #read(): Promise<Session> {
    this.#reading ??= this.#reload().finally(() => {
      this.#readAt = performance.now();
      this.#reading = undefined;
    });
    return this.#reading;
  }

  async #reload(): Promise<Session> {
    await sleep(Math.max(0, this.#readAt + READS_APART_MS - performance.now()));
    try {
      this.#session = await this.#renewed(this.#session);
    } catch (error) {
      if (hasCode(error, 'forbidden', 'conflict')) {
        this.#session = undefined;
        throw new BucketAccessLost(error.code, error.message);
      }
      // An outage of the table, KMS or STS is no reason to stop using keys that may well work.
      log.warn("could not read a disk's keys", { disk_id: this.#diskId, error });
      if (!this.#session)
        throw new TorporError('unavailable', "The host could not read the disk's keys. Its log says why.");
    }
    return this.#session;
  }

  async #renewed(old: Session | undefined): Promise<Session> {
    const disk = await this.#find();
    if (!disk) throw new TorporError('forbidden', 'The disk was deleted.');
    const isSame = old && old.disk.sealed_keys === disk.sealed_keys && old.disk.role_arn === disk.role_arn;
    if (isSame && !(disk.role_arn && Date.now() - old.keysAt > ROLE_RENEW_MS)) return old;
    const keys: StoreKeys | undefined = disk.sealed_keys
      ? JSON.parse(await this.#host.secrets.open(disk.sealed_keys, { purpose: 'disk', id: disk.id }))
      : await assumeRole(disk);
    if (!keys) throw new TorporError('forbidden', `The role ${disk.role_arn} does not trust this sandbox's host.`);
    const store = old?.store ?? new Store(disk.config, disk.local ? dialLocally : this.#host.uplink.dial);
    return { disk, store, keys, keysAt: Date.now() };
  }
}
