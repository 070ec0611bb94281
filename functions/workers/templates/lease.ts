// One worker at a time advances a template. Each of its writes holds only while the item still names its lease, and it
// stops acting on the builder before that lease can pass to another.
import { randomUUID } from 'node:crypto';
import { sleep } from '../../../shared/async.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { CLOCK_SKEW_MAX_MS } from '../../../shared/limits.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { type LogLine, writeLog } from '../../control/store/template-logs.ts';
import { changeTemplate, getTemplate, type TemplateItem } from '../../control/store/templates.ts';

const LEASE_MS = scaled(30 * SECOND_MS);
const RENEW_AFTER_MS = LEASE_MS / 3;
/** How soon a build notices that its template was deleted. */
const LOOK_EVERY_MS = SECOND_MS;

export class LeaseLost extends Error {}

export class Lease {
  readonly table: Table;
  readonly #id: string | undefined;
  readonly #interruption = new AbortController();
  readonly #ended = new AbortController();
  #item: TemplateItem;
  #expiry: NodeJS.Timeout | undefined;

  private constructor(table: Table, item: TemplateItem) {
    this.table = table;
    this.#id = item.lease_id;
    this.#item = item;
    this.#see(item);
    void this.#keep();
  }

  /** Gives `undefined` if the template is not due, or another worker was first. */
  static async take(table: Table, id: string, now: number): Promise<Lease | undefined> {
    const seen = await getTemplate(table, id);
    if (!seen) return undefined;
    const lease_id = randomUUID();
    const item = await changeTemplate(table, seen, ({ due_at }) =>
      due_at !== undefined && due_at <= now ? { lease_id, due_at: Date.now() + LEASE_MS } : undefined,
    );
    return item.lease_id === lease_id ? new Lease(table, item) : undefined;
  }

  get item(): TemplateItem {
    return this.#item;
  }

  /** Aborts when the lease is lost or the template is deleted. */
  get interrupted(): AbortSignal {
    return this.#interruption.signal;
  }

  /** Stores the fields and adds the lines to the log, both or neither. */
  async save(fields: Partial<TemplateItem>, lines: readonly LogLine[] = []): Promise<void> {
    this.#ended.signal.throwIfAborted();
    const logged = lines.length > 0 && (await writeLog(this.table, { ...this.#item, ...fields }, lines));
    await this.#change(() => ({ ...fields, ...logged }));
  }

  /** Lets go. `dueAt` is when a worker should take the template up again, if ever. */
  async release(dueAt: number | undefined): Promise<void> {
    const sawDeletion = this.#item.deleted_at !== undefined;
    await this.#change(({ deleted_at }) => ({
      lease_id: undefined,
      due_at: deleted_at && !sawDeletion ? deleted_at : dueAt,
    }));
  }

  /** Stops renewing, and leaves the item as it is. */
  end(): void {
    clearTimeout(this.#expiry);
    const reason = new LeaseLost('The lease on the template has ended.');
    this.#ended.abort(reason);
    this.#interruption.abort(reason);
  }

  async #change(decide: (item: TemplateItem) => Partial<TemplateItem>): Promise<void> {
    const item = await changeTemplate(this.table, this.#item, (newest) => {
      if (newest.lease_id !== this.#id) this.end();
      this.#ended.signal.throwIfAborted();
      return decide(newest);
    });
    this.#see(item);
  }

  #see(item: TemplateItem): void {
    if (item.generation < this.#item.generation || this.#ended.signal.aborted) return;
    this.#item = item;
    clearTimeout(this.#expiry);
    this.#expiry = setTimeout(
      () => this.end(),
      Math.min((item.due_at ?? 0) - CLOCK_SKEW_MAX_MS - Date.now(), LEASE_MS),
    );
    if (item.lease_id !== this.#id) this.end();
    else if (item.deleted_at) this.#interruption.abort(new Error('The template was deleted.'));
  }

  async #keep(): Promise<void> {
    const { signal } = this.#ended;
    while (!signal.aborted) {
      try {
        await sleep(LOOK_EVERY_MS, signal);
        this.#see((await getTemplate(this.table, this.#item.id)) ?? this.#item);
        const isFresh = (this.#item.due_at ?? 0) - Date.now() > LEASE_MS - RENEW_AFTER_MS;
        if (!isFresh) await this.#change(() => ({ due_at: Date.now() + LEASE_MS }));
      } catch {
        // The next turn tries again, and the timer ends the lease if none succeeds in time.
      }
    }
  }
}
