// One worker at a time advances a run. Its writes hold only while the item still names its lease, and nothing that
// must happen once depends on a clock.
import { randomUUID } from 'node:crypto';
import type { Table } from '../../../shared/aws/table.ts';
import { changeRun, RUN_LEASE_MS, type RunItem } from '../../control/store/trigger-runs.ts';

const RENEW_EVERY_MS = RUN_LEASE_MS / 3;

export function isHeld({ lease_id, due_at }: RunItem, now: number): boolean {
  return lease_id !== undefined && due_at > now;
}

export class Hold {
  readonly #table: Table;
  readonly #id: string | undefined;
  readonly #ended = new AbortController();
  readonly #renewal: NodeJS.Timeout;
  #run: RunItem;

  private constructor(table: Table, run: RunItem) {
    this.#table = table;
    this.#id = run.lease_id;
    this.#run = run;
    // One that fails is tried again, and a lease that ran out meanwhile shows at the next write.
    this.#renewal = setInterval(() => this.save({}).catch(() => {}), RENEW_EVERY_MS);
  }

  /** For a run that has its seat. Gives `undefined` if it has ended, or another worker has it. */
  static async take(table: Table, seen: RunItem, now: number): Promise<Hold | undefined> {
    const lease_id = randomUUID();
    const run = await changeRun(table, seen, (newest) =>
      newest.ended_at !== undefined || isHeld(newest, now)
        ? undefined
        : { lease_id, seated: true, due_at: Date.now() + RUN_LEASE_MS },
    );
    return run.lease_id === lease_id ? new Hold(table, run) : undefined;
  }

  get run(): RunItem {
    return this.#run;
  }

  /** Aborts when the run is no longer this worker's. */
  get ended(): AbortSignal {
    return this.#ended.signal;
  }

  /** Stores the fields and renews the lease, or throws if that has passed to another worker. */
  async save(fields: Partial<RunItem>): Promise<void> {
    const run = await changeRun(this.#table, this.#run, (newest) => {
      if (newest.lease_id !== this.#id) this.end();
      this.ended.throwIfAborted();
      return { due_at: Date.now() + RUN_LEASE_MS, ...fields };
    });
    if (run.generation > this.#run.generation) this.#run = run;
  }

  /** Stops renewing, and leaves the item as it is. */
  end(): void {
    clearInterval(this.#renewal);
    this.#ended.abort(new Error('The lease on the run has ended.'));
  }
}
