// A build's lease also watches its template. A builder cannot be fenced by a conditional write, so the worker stops acting
// on it when the template is deleted, and before the lease can pass to another.

import { sleep } from '../../../shared/async.ts';
import { acquire, Lease, type LeaseFormat } from '../../../shared/aws/lease.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { CLOCK_SKEW_MAX_MS } from '../../../shared/limits.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { type LogLine, writeLog } from '../../control/store/template-logs.ts';
import { getTemplate, type TemplateItem, withTemplateKeys } from '../../control/store/templates.ts';

const LEASE_MS = scaled(30 * SECOND_MS);
const RENEW_AFTER_MS = LEASE_MS / 3;
/** How soon a build notices that its template was deleted. */
const LOOK_EVERY_MS = SECOND_MS;

const FORMAT: LeaseFormat<TemplateItem> = {
  holder: 'lease_id',
  expiresAt: 'due_at',
  durationMs: LEASE_MS,
  withKeys: withTemplateKeys,
};

export class TemplateLease extends Lease<TemplateItem> {
  readonly #deleted = new AbortController();
  /** Aborts when the lease ends or the template is deleted. */
  readonly interrupted: AbortSignal = AbortSignal.any([this.ended, this.#deleted.signal]);
  #expiry: NodeJS.Timeout | undefined;

  /** Gives `undefined` if the template is not due, or another worker was first. */
  static async acquire(table: Table, id: string, now: number): Promise<TemplateLease | undefined> {
    const seen = await getTemplate(table, id);
    const item = seen && (await acquire(table, FORMAT, seen, ({ due_at }) => due_at !== undefined && due_at <= now));
    if (!item) return undefined;
    const lease = new TemplateLease(table, FORMAT, item);
    lease.observe(item);
    void lease.#watch();
    return lease;
  }

  /** Stores the fields and adds the lines to the log, both or neither. */
  async save(fields: Partial<TemplateItem>, lines: readonly LogLine[] = []): Promise<void> {
    this.ended.throwIfAborted();
    const logged = lines.length > 0 && (await writeLog(this.table, { ...this.item, ...fields }, lines));
    await this.renew({ ...fields, ...logged });
  }

  /** `dueAt` is when a worker should take the template up again, if ever. A deletion meanwhile makes it due at once. */
  releaseUntil(dueAt: number | undefined): Promise<void> {
    const sawDeletion = this.item.deleted_at !== undefined;
    return this.release(({ deleted_at }) => ({ due_at: deleted_at && !sawDeletion ? deleted_at : dueAt }));
  }

  protected override observe(item: TemplateItem): void {
    super.observe(item);
    const { due_at = 0, deleted_at } = this.item;
    clearTimeout(this.#expiry);
    this.#expiry = setTimeout(
      () => this.abandon(),
      Math.min(due_at - CLOCK_SKEW_MAX_MS - Date.now(), LEASE_MS),
    ).unref();
    if (deleted_at) this.#deleted.abort(new Error('The template was deleted.'));
  }

  async #watch(): Promise<void> {
    while (!this.ended.aborted) {
      try {
        await sleep(LOOK_EVERY_MS, this.ended);
        this.observe((await getTemplate(this.table, this.item.id)) ?? this.item);
        if ((this.item.due_at ?? 0) - Date.now() <= LEASE_MS - RENEW_AFTER_MS) await this.renew();
      } catch {
        // The next round tries again, and the timer ends the lease if none succeeds in time.
      }
    }
  }
}
