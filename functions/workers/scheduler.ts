// Calls workers where there is no EventBridge to do it. A worker with work is called at its own pace. One without sleeps
// until its next item is due, or until a message says that a new one is due sooner. It also looks after a long sleep,
// so no work depends on a message.
import { setMaxListeners } from 'node:events';
import { backoffMs, sleep } from '../../shared/async.ts';
import type { WakeQueue, Wakes } from '../../shared/aws/wake-queue.ts';
import { log } from '../../shared/log.ts';
import { EVERY_TOPIC } from '../../shared/store/waker.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';

/** An index may not show an item yet when its message arrives, so a look within this time of one is repeated. */
export const INDEX_WAIT_MS = scaled(5 * SECOND_MS);
/** Shorter than `INDEX_WAIT_MS`, so that no worker sleeps between two failed reads of the queue. */
const RETRY_MAX_MS = 4 * SECOND_MS;

export interface Job {
  name: string;
  /** The topics of the messages that wake it. */
  topics: readonly string[];
  /** The pause before each look. */
  everyMs: number;
  sleepMaxMs: number;
  /** When it next has work, as far as the table shows: 0 for now, and `Infinity` for never. */
  nextDueAt(): Promise<number>;
  run(): Promise<unknown>;
}

/** When one job is to look next. */
class Alarm {
  #at = 0;
  #heardAt = Number.NEGATIVE_INFINITY;
  #onChange = (): void => {};

  hear(at: number): void {
    this.#heardAt = performance.now();
    this.setBy(at);
  }

  setBy(at: number): void {
    if (at >= this.#at) return;
    this.#at = at;
    this.#onChange();
  }

  /** Waits for its time, and is then unset, so that whatever is heard during the look counts for the next. */
  async rung(signal: AbortSignal, sleepMaxMs: number): Promise<void> {
    const until = performance.now() + sleepMaxMs;
    await new Promise<void>((resolve) => {
      let timer: NodeJS.Timeout | undefined;
      const ring = (): void => {
        clearTimeout(timer);
        signal.removeEventListener('abort', ring);
        this.#onChange = () => {};
        resolve();
      };
      this.#onChange = () => {
        clearTimeout(timer);
        // A timer can fire a millisecond early, when nothing would be due yet.
        timer = setTimeout(ring, Math.max(0, Math.min(this.#at + 1 - Date.now(), until - performance.now())));
      };
      this.#onChange();
      signal.addEventListener('abort', ring);
    });
    this.#at = performance.now() - this.#heardAt < INDEX_WAIT_MS ? 0 : Number.POSITIVE_INFINITY;
  }
}

export class Scheduler {
  readonly #queue: Pick<WakeQueue, 'receive'> | undefined;
  readonly #alarms = new Map<Job, Alarm>();

  /** Without a queue no job sleeps. */
  constructor(queue: Pick<WakeQueue, 'receive'> | undefined) {
    this.#queue = queue;
  }

  /** Works until `signal` aborts. */
  async run(jobs: Job[], signal: AbortSignal = new AbortController().signal): Promise<void> {
    setMaxListeners(0, signal);
    for (const job of jobs) this.#alarms.set(job, new Alarm());
    const loops = [...this.#alarms].map(([job, alarm]) => this.#repeat(job, alarm, signal));
    await Promise.all([...loops, this.#listen(signal)]);
  }

  wake(wakes: Wakes): void {
    for (const [{ topics }, alarm] of this.#alarms) {
      const times = [EVERY_TOPIC, ...topics].flatMap((topic) => wakes[topic] ?? []);
      if (times.length > 0) alarm.hear(Math.min(...times));
    }
  }

  async #repeat(job: Job, alarm: Alarm, signal: AbortSignal): Promise<void> {
    while (!signal.aborted) {
      // Also before the first look, so that hosts which start with the workers can take their leases again first.
      await pause(job.everyMs, signal);
      if (signal.aborted) return;
      await alarm.rung(signal, this.#queue ? Math.max(0, job.sleepMaxMs - job.everyMs) : 0);
      if (signal.aborted) return;
      // If the look fails, the job may still get through part of its work, and it reports the cause.
      const dueAt = await job.nextDueAt().catch(() => 0);
      alarm.setBy(dueAt);
      if (dueAt <= Date.now()) {
        await job.run().catch((error: unknown) => log.warn('a worker failed', { worker: job.name, error }));
      }
    }
  }

  async #listen(signal: AbortSignal): Promise<void> {
    for (let failures = 0; this.#queue && !signal.aborted; ) {
      try {
        await this.#queue.receive((wakes) => this.wake(wakes), signal);
        failures = 0;
      } catch (error) {
        if (signal.aborted) return;
        if (failures === 0) log.warn('could not read the wake queue; no worker sleeps meanwhile', { error });
        this.wake({ [EVERY_TOPIC]: 0 });
        await pause(backoffMs(failures++, SECOND_MS / 4, RETRY_MAX_MS), signal);
      }
    }
  }
}

/** Ends early if `signal` aborts. */
function pause(ms: number, signal: AbortSignal): Promise<void> {
  return sleep(ms, signal).catch(() => {});
}
