// A lease gives one holder at a time the right to work on an item. Two attributes of that item store it: the holder's
// id, and when it expires. The expiry only decides when another may take over. Safety comes from the writes, each of
// which succeeds only while the item still names this holder.
import { hasCode } from '../errors.ts';
import { newId } from '../ids.ts';
import { aside } from '../request.ts';
import type { Generational, Key, Table } from './table.ts';

/** How one kind of item stores its lease. */
export interface LeaseFormat<T> {
  holder: keyof T & string;
  expiresAt: keyof T & string;
  durationMs: number;
  /** Derives the index keys of a generational item before each write. */
  withKeys?: (item: T) => T;
}

const RENEWALS_PER_DURATION = 4;

export class LeaseLost extends Error {
  constructor() {
    super('The lease has ended, or another worker has taken it over.');
  }
}

/**
 * Takes the lease on a generational item if `isFree` holds for its newest state, and stores `fields` in the same write.
 * Gives the item as it was stored.
 */
export async function acquire<T extends Generational>(
  table: Table,
  { holder, expiresAt, durationMs, withKeys = (item) => item }: LeaseFormat<T>,
  seen: T,
  isFree: (item: T) => boolean,
  fields?: Partial<T>,
): Promise<T | undefined> {
  const id = newId();
  const take = (item: T): T => withKeys({ ...item, ...fields, [holder]: id, [expiresAt]: Date.now() + durationMs });
  const item = await table.change(seen, (newest) => (isFree(newest) ? take(newest) : undefined)).catch(unlessDeleted);
  return item?.[holder] === id ? item : undefined;
}

function unlessDeleted(error: unknown): undefined {
  if (!hasCode(error, 'not_found')) throw error;
}

export class Lease<T extends Key & { generation?: number }> {
  readonly table: Table;
  readonly #format: LeaseFormat<T>;
  readonly #id: unknown;
  readonly #ended = new AbortController();
  #item: T;
  #renewal: NodeJS.Timeout | undefined;

  /** Takes the item as the write that acquired the lease stored it. */
  constructor(table: Table, format: LeaseFormat<T>, item: T) {
    this.table = table;
    this.#format = format;
    this.#id = item[format.holder];
    this.#item = item;
  }

  get item(): T {
    return this.#item;
  }

  /** Aborts once the lease is lost, released or abandoned. */
  get ended(): AbortSignal {
    return this.#ended.signal;
  }

  /** Extends the lease and stores `fields` in the same write. Throws `LeaseLost` if the lease has ended. */
  async renew(fields?: Partial<T>): Promise<void> {
    const { expiresAt, durationMs } = this.#format;
    const stored = await this.#write(() => ({ [expiresAt]: Date.now() + durationMs, ...fields }) as Partial<T>);
    if (stored) return this.observe(stored);
    this.abandon();
    throw new LeaseLost();
  }

  /** Renews in the background until the lease ends. A failure can be ignored, since the next write finds out. */
  keepRenewing(): this {
    const everyMs = this.#format.durationMs / RENEWALS_PER_DURATION;
    this.#renewal = setInterval(() => this.renew().catch(() => {}), everyMs).unref();
    return this;
  }

  /** Frees the item and stores `fields` in the same write. It does nothing if the lease has ended. */
  async release(fields?: Partial<T> | ((newest: T) => Partial<T>)): Promise<void> {
    const freed = { [this.#format.holder]: undefined, [this.#format.expiresAt]: undefined } as Partial<T>;
    await this.#write((newest) => ({ ...freed, ...(typeof fields === 'function' ? fields(newest) : fields) }));
    this.abandon();
  }

  /** Stops renewing and writing, and leaves the stored lease to expire. */
  abandon(): void {
    clearInterval(this.#renewal);
    this.#ended.abort(new LeaseLost());
  }

  /** Takes in a state of the item that was just read or written. Answers may arrive out of order. */
  protected observe(item: T): void {
    if ((item.generation ?? 0) < (this.#item.generation ?? 0)) return;
    this.#item = item;
    if (item[this.#format.holder] !== this.#id) this.abandon();
  }

  /** Gives `undefined` if the lease has ended. It runs `aside`, since a request's fence may itself renew a lease. */
  #write(decide: (newest: T) => Partial<T>): Promise<T | undefined> {
    const { holder, withKeys = (item) => item } = this.#format;
    return aside(async () => {
      if (this.ended.aborted) return undefined;
      if (this.#item.generation === undefined) {
        const whileHeld = { condition: `#${holder} = :held_by`, values: { ':held_by': this.#id } };
        return this.table.patch<T>(this.#item, decide(this.#item), whileHeld);
      }
      // Others write to a generational item too, and its index keys depend on all of it, so it is replaced whole.
      let isHeld = true;
      const stored = await this.table
        .change(this.#item as T & Generational, (newest) => {
          isHeld = newest[holder] === this.#id && !this.ended.aborted;
          return isHeld ? (withKeys({ ...newest, ...decide(newest) }) as T & Generational) : undefined;
        })
        .catch(unlessDeleted);
      return isHeld ? stored : undefined;
    });
  }
}
