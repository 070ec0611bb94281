// The Lambda handlers for events in and out, and the loops that call them where there is no Lambda.
import { sqsClient } from '../../../shared/aws/queues.ts';
import { integerSetting, requiredSetting, serviceAddress } from '../../../shared/config.ts';
import { dialFromEnvironment } from '../../../shared/network/dial.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { controlServicesFromEnvironment } from '../../control/caller.ts';
import { EventQueues, QUEUE_SETTINGS } from '../../control/events/event-queues.ts';
import { servicesFromEnvironment } from '../../control/services.ts';
import type { Batch, BatchResult } from '../triggers/batch.ts';
import { ingestBatch } from '../triggers/intake.ts';
import { readQueue } from '../triggers/reader.ts';
import { processRunBatch } from '../triggers/run.ts';
import { parseSources } from '../triggers/sources.ts';
import { Bus } from './bus.ts';
import { type Dispatched, dispatch } from './dispatch.ts';

/** Each Lambda has only the settings of its own handler, so nothing is made before it is needed. */
function lazily<T>(make: () => T): () => T {
  let made: T | undefined;
  return () => (made ??= make());
}

const sources = lazily(() => parseSources(process.env.TORPOR_TRIGGER_SOURCES));
const forIntake = lazily(() => ({ ...servicesFromEnvironment(), eventQueues: EventQueues.fromEnvironment() }));
const forRuns = lazily(() => controlServicesFromEnvironment());
export const forDispatch = lazily(() => ({ ...forIntake(), dial: dialFromEnvironment(), bus: Bus.fromEnvironment() }));

/** For the queues that are bound to triggers. */
export function triggerIntake(batch: Batch): Promise<BatchResult> {
  return ingestBatch(forIntake(), sources(), batch);
}

/** For the run queue. */
export function triggerRunner(batch: Batch): Promise<BatchResult> {
  return processRunBatch(forRuns(), batch);
}

/** For a schedule. */
export function eventDispatcher(): Promise<Dispatched> {
  return dispatch(forDispatch(), { watchMs: integerSetting('TORPOR_EVENT_WATCH_SECONDS', 0) * SECOND_MS });
}

/** Throws at once if a setting is wrong, and otherwise reads for as long as the process lives. */
export function readTriggerQueues(): void {
  const client = sqsClient(serviceAddress('sqs'));
  const url = requiredSetting(QUEUE_SETTINGS.runs);
  void readQueue(client, { name: url.slice(url.lastIndexOf('/') + 1), url }, triggerRunner);
  for (const name of sources().keys()) void readQueue(client, { name }, triggerIntake);
}
