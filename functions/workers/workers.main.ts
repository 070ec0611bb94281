// Runs the workers in one process, where there is no Lambda and no EventBridge.
import { sleep } from '../../shared/async.ts';
import { WakeQueue } from '../../shared/aws/wake-queue.ts';
import { runProgram } from '../../shared/child.ts';
import { log } from '../../shared/log.ts';
import { Waker } from '../../shared/store/waker.ts';
import { scaled } from '../../shared/timeouts.ts';
import * as collection from './collection/worker.ts';
import { forDispatch, readTriggerQueues } from './events/worker.ts';
import { scheduledJobs } from './schedule.ts';
import { Scheduler } from './scheduler.ts';
import { collector } from './workers-lambda.main.ts';

/** Objects become garbage with no write to show it, so the collector goes by the clock. */
async function keepCollecting(): Promise<never> {
  for (;;) {
    await sleep(scaled(collection.EVERY_MS));
    await collector().catch((error: unknown) => log.warn('a worker failed', { worker: 'collector', error }));
  }
}

runProgram(async () => {
  const scheduler = new Scheduler(WakeQueue.fromEnvironment());
  const jobs = scheduledJobs(forDispatch(), scheduler);
  Waker.fromEnvironment()?.wakeAll();
  readTriggerQueues();
  void scheduler.run(jobs);
  void keepCollecting();
  return {};
});
