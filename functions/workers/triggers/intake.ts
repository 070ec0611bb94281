// Turns events into stored runs. A message is done with once its run is stored, however long that then takes.

import { EventId } from '../../../shared/wire/triggers.ts';
import { accept, type IntakeServices } from '../../control/events/accept.ts';
import { identify, OWN_ID } from '../../control/events/identify.ts';
import { findTrigger } from '../../control/store/triggers.ts';
import { type Batch, type BatchResult, eachRecord, type QueueRecord, queueNameOf } from './batch.ts';
import type { Sources } from './sources.ts';

async function ingest(services: IntakeServices, sources: Sources, record: QueueRecord): Promise<void> {
  const queue = queueNameOf(record);
  const source = sources.get(queue);
  if (!source) throw new Error(`The queue ${queue} is not in TORPOR_TRIGGER_SOURCES.`);
  const identity = identify(record.body, { source: 'sqs', event_id: record.messageId });
  if (!identity) return;
  const trigger = await findTrigger(services.table, source.account_id, source.trigger);
  if (!trigger) throw new Error(`The account ${source.account_id} has no trigger named ${source.trigger}.`);
  const ownId = EventId.safeParse(record.messageAttributes?.[OWN_ID]?.stringValue).data;
  await accept(services, trigger, { ...identity, event_id: ownId ?? identity.event_id, event: record.body });
}

/** A message that is reported comes again, until its queue's redrive policy moves it to the dead-letter queue. */
export function ingestBatch(services: IntakeServices, sources: Sources, batch: Batch): Promise<BatchResult> {
  return eachRecord(batch, (record) => ingest(services, sources, record));
}
