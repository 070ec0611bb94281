// The scheduled half of events. All that it does is found through `by_due` and stays due until it is done, so any
// number of calls may overlap, and any may die.
import { mapLimit, sleep } from '../../../shared/async.ts';
import { allShards } from '../../../shared/aws/shards.ts';
import type { Key } from '../../../shared/aws/table.ts';
import { log } from '../../../shared/log.ts';
import { OUTBOX_DUE } from '../../../shared/store/outbox.ts';
import { MINUTE_MS, SECOND_MS } from '../../../shared/units.ts';
import { ACCOUNT_PREFIX } from '../../control/store/accounts.ts';
import { EXPIRY_DUE, RUNS_DUE } from '../../control/store/trigger-runs.ts';
import { SCHEDULES_DUE } from '../../control/store/triggers.ts';
import { DELIVERIES_DUE } from '../../control/store/webhooks.ts';
import { type DueKey, dueInShard, inFairOrder, oldestFirst } from '../due-keys.ts';
import { fireSchedule, requeueOverdue } from '../triggers/due.ts';
import { deliver } from './deliver.ts';
import { publish } from './publish.ts';
import type { DispatchServices } from './services.ts';

/** No new work is begun this long after the watch has ended. What is under way then takes 10 s more at most. */
const BACKLOG_BUDGET_MS = 45 * SECOND_MS;
/** A look attends to this many at most. Up to that many go oldest first, which keeps events roughly in order. */
const DUE_PER_LOOK_MAX = 8000;
const AT_ONCE = 8;
const POSTS_AT_ONCE_PER_WEBHOOK = 4;
const WEBHOOKS_AT_ONCE_MAX = 64;

export interface Dispatched {
  done: number;
  failed: number;
}

/** The work for one partition of `by_due`, and how often to look for it. */
export interface DispatchJob {
  due: string;
  everyMs: number;
  look(): Promise<void>;
}

type Work = (key: Key, now: number) => Promise<unknown>;

class Dispatch {
  readonly counts: Dispatched = { done: 0, failed: 0 };
  readonly #services: DispatchServices;
  readonly #now: () => number;
  readonly #stopAt: number;
  /** By webhook, so that a slow server holds up only its own deliveries. */
  readonly #byWebhook = new Map<string, { due: Set<string>; senders: Set<Promise<void>> }>();

  constructor(services: DispatchServices, now: () => number, stopAt: number) {
    this.#services = services;
    this.#now = now;
    this.#stopAt = stopAt;
  }

  jobs(): DispatchJob[] {
    const services = this.#services;
    const toPost = async (key: Key): Promise<void> => this.#post(key);
    const expire = (key: Key, now: number): Promise<unknown> =>
      services.table.delete(key, {
        condition: 'begins_with(#due_pk, :expiry) AND #due_at <= :now',
        values: { ':expiry': EXPIRY_DUE, ':now': now },
      });
    const job = (due: string, everyMs: number, work: Work): DispatchJob => ({
      due,
      everyMs,
      look: () => this.#processDue(due, work),
    });
    return [
      job(OUTBOX_DUE, SECOND_MS, (key, now) => publish(services, key, now, toPost)),
      job(DELIVERIES_DUE, 3 * SECOND_MS, toPost),
      job(RUNS_DUE, 5 * SECOND_MS, (key, now) => requeueOverdue(services, key, now)),
      job(SCHEDULES_DUE, 5 * SECOND_MS, (key, now) => fireSchedule(services, key, now)),
      job(EXPIRY_DUE, MINUTE_MS, expire),
    ];
  }

  async postsDone(): Promise<void> {
    await Promise.all([...this.#byWebhook.values()].flatMap(({ senders }) => [...senders]));
  }

  async #processDue(due: string, work: Work): Promise<void> {
    const now = this.#now();
    const look = (partition: string): Promise<DueKey[]> =>
      dueInShard(this.#services.table, partition, now).catch((error: unknown) => {
        this.#fail(partition, error);
        return [];
      });
    const keys = oldestFirst((await Promise.all(allShards(due).map(look))).flat());
    // A host can put any index key on its own items, and must not fire a trigger or have a body signed that way.
    const trusted = due === OUTBOX_DUE ? keys : keys.filter(({ pk }) => pk.startsWith(ACCOUNT_PREFIX));
    const chosen = trusted.length > DUE_PER_LOOK_MAX ? inFairOrder(trusted).slice(0, DUE_PER_LOOK_MAX) : trusted;
    await mapLimit(chosen, AT_ONCE, (key) => this.#do(key, work));
  }

  async #do(key: Key, work: Work): Promise<void> {
    if (performance.now() > this.#stopAt) return;
    await work(key, this.#now()).then(
      () => this.counts.done++,
      (error: unknown) => this.#fail(`${key.pk} ${key.sk}`, error),
    );
  }

  #fail(key: string, error: unknown): void {
    this.counts.failed++;
    log.warn('could not dispatch; it stays due', { key, error });
  }

  /** One that finds no room stays due for the next look. */
  #post({ pk, sk }: Key): void {
    if (!this.#byWebhook.has(pk) && this.#byWebhook.size >= WEBHOOKS_AT_ONCE_MAX) return;
    const queue = this.#byWebhook.get(pk) ?? { due: new Set<string>(), senders: new Set<Promise<void>>() };
    this.#byWebhook.set(pk, queue);
    queue.due.add(sk);
    if (queue.senders.size >= POSTS_AT_ONCE_PER_WEBHOOK) return;
    const send = async (): Promise<void> => {
      for (const next of queue.due) {
        queue.due.delete(next);
        await this.#do({ pk, sk: next }, (key, now) => deliver(this.#services, key, now));
      }
      queue.senders.delete(sender);
      if (queue.senders.size === 0) this.#byWebhook.delete(pk);
    };
    const sender = send();
    queue.senders.add(sender);
  }
}

/** For a process that lives on, and decides itself when each job looks. */
export function dispatchJobs(services: DispatchServices): DispatchJob[] {
  return new Dispatch(services, Date.now, Number.POSITIVE_INFINITY).jobs();
}

/** Does what is due, and keeps looking for more for `watchMs`. */
export async function dispatch(
  services: DispatchServices,
  { watchMs = 0, now = Date.now }: { watchMs?: number; now?: () => number } = {},
): Promise<Dispatched> {
  const watchUntil = performance.now() + watchMs;
  const work = new Dispatch(services, now, watchUntil + BACKLOG_BUDGET_MS);
  await Promise.all(
    work.jobs().map(async ({ everyMs, look }) => {
      for (await look(); performance.now() + everyMs < watchUntil; await look()) await sleep(everyMs);
    }),
  );
  await work.postsDone();
  return work.counts;
}
