// Finds what stays the same when AWS delivers one event twice. An SQS message's own id does not: a source that sends
// again makes a new message.
import { createHash } from 'node:crypto';
import { z } from 'zod';
import { EventId } from '../../../shared/wire/triggers.ts';
import type { Arrival } from '../store/trigger-runs.ts';

export type Identity = Pick<Arrival, 'source' | 'event_id'>;

/** The field of a JSON body, or the message attribute, by which a sender names its own event. */
export const OWN_ID = 'torpor_event_id';

const S3Notification = z.object({
  Records: z
    .array(
      z.object({
        eventName: z.string(),
        eventTime: z.string(),
        responseElements: z.object({ 'x-amz-request-id': z.string().optional() }).nullish(),
        s3: z.object({
          bucket: z.object({ name: z.string() }),
          object: z.object({ key: z.string(), versionId: z.string().nullish(), sequencer: z.string().nullish() }),
        }),
      }),
    )
    .min(1),
});
const S3Test = z.object({ Event: z.literal('s3:TestEvent') });
const SnsNotification = z.object({ Type: z.literal('Notification'), MessageId: EventId, Message: z.string() });
const SnsOwnId = z.object({ MessageAttributes: z.object({ [OWN_ID]: z.object({ Value: EventId }) }) });
const BusEvent = z.object({ id: EventId, source: z.string(), 'detail-type': z.string(), time: z.string() });
const Tick = z.object({ source: z.literal('aws.events'), resources: z.tuple([z.string()]) });
const S3Detail = z.object({
  source: z.literal('aws.s3'),
  detail: z.object({
    bucket: z.object({ name: z.string() }),
    object: z.object({ key: z.string(), 'version-id': z.string().optional(), sequencer: z.string() }),
  }),
});
/** Torpor's own events can reach the bus twice, and the bus gives each an id of its own. */
const TorporDetail = z.object({ source: z.literal('torpor'), detail: z.object({ id: EventId }) });

function digest(source: Identity['source'], parts: unknown): Identity {
  return { source, event_id: `${source}:${createHash('sha256').update(JSON.stringify(parts)).digest('hex')}` };
}

function parsed(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    // Any text is an event.
    return undefined;
  }
}

function ofBusEvent(value: unknown): Identity | undefined {
  const event = BusEvent.safeParse(value).data;
  if (!event) return undefined;
  const tick = event['detail-type'] === 'Scheduled Event' && Tick.safeParse(value).data;
  if (tick) return digest('schedule', [tick.resources, event.time]);
  const change = S3Detail.safeParse(value).data;
  if (change) return digest('s3', [event['detail-type'], change.detail]);
  return { source: 'eventbridge', event_id: TorporDetail.safeParse(value).data?.detail.id ?? event.id };
}

function identityOf(value: unknown, fallback: Identity): Identity | undefined {
  if (S3Test.safeParse(value).success) return undefined;
  const own = z.object({ [OWN_ID]: EventId }).safeParse(value).data;
  if (own) return { ...fallback, event_id: own[OWN_ID] };
  const changes = S3Notification.safeParse(value).data?.Records.map(({ eventName, eventTime, responseElements, s3 }) =>
    // Only writes and deletes have a sequencer.
    [eventName, s3, s3.object.sequencer || [eventTime, responseElements]],
  );
  return changes ? digest('s3', changes) : (ofBusEvent(value) ?? fallback);
}

/** Gives `fallback` for a body of no known shape, and `undefined` for the message with which S3 tests a new wiring. */
export function identify(body: string, fallback: Identity): Identity | undefined {
  const value = parsed(body);
  const sns = SnsNotification.safeParse(value).data;
  if (!sns) return identityOf(value, fallback);
  const event_id = SnsOwnId.safeParse(value).data?.MessageAttributes[OWN_ID].Value;
  if (event_id) return { source: 'sns', event_id };
  return identityOf(parsed(sns.Message), { source: 'sns', event_id: sns.MessageId });
}
