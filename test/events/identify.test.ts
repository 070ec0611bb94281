import fc from 'fast-check';
import { expect, test } from 'vitest';
import { identify } from '../../functions/control/events/identify.ts';
import { signedHeaders } from '../../functions/workers/events/post.ts';
import { parseSources } from '../../functions/workers/triggers/sources.ts';
import { busEvent, S3_TEST_EVENT, s3BusEvent, s3Notification, scheduledEvent, snsNotification } from './shapes.ts';

let messages = 0;
/** Every delivery is a new SQS message. */
const delivered = (body) => identify(body, { source: 'sqs', event_id: `message-${messages++}` });
const tagging = (eventTime) => s3Notification({ eventName: 'ObjectTagging:Put', sequencer: null, eventTime });
const own = (id) => busEvent({ source: 'torpor', detail: { id } });
const named = (Value) =>
  JSON.stringify({
    ...JSON.parse(snsNotification('hi', `published-${messages++}`)),
    MessageAttributes: { torpor_event_id: { Type: 'String', Value } },
  });

test.each([
  ['sns', named('one'), named('one'), named('two')],
  [
    's3',
    s3Notification(),
    s3Notification({ eventTime: '2026-03-01T10:00:01.000Z' }),
    s3Notification({ sequencer: '01' }),
  ],
  ['s3', s3Notification(), snsNotification(s3Notification()), s3Notification({ key: 'other' })],
  ['s3', tagging('a'), tagging('a'), tagging('b')],
  ['s3', s3BusEvent('01'), s3BusEvent('01'), s3BusEvent('02')],
  ['sns', snsNotification('hi', 'one'), snsNotification('hi', 'one'), snsNotification('hi', 'two')],
  ['eventbridge', busEvent({ id: 'one' }), snsNotification(busEvent({ id: 'one' })), busEvent()],
  ['eventbridge', own('evt-1'), own('evt-1'), own('evt-2')],
  ['schedule', scheduledEvent('10:00'), scheduledEvent('10:00'), scheduledEvent('10:01')],
  ['schedule', scheduledEvent('10:00'), scheduledEvent('10:00'), scheduledEvent('10:00', 'other')],
  ['sqs', '{"torpor_event_id":"a"}', '{"torpor_event_id":"a","try":2}', '{"torpor_event_id":"b"}'],
])('%s (%#): a second delivery has the same identity, and another event does not', (source, first, again, other) => {
  const identity = delivered(first);
  expect(identity?.source).toBe(source);
  expect(delivered(again)).toEqual(identity);
  expect(delivered(other)?.event_id).not.toBe(identity?.event_id);
});

test("S3's test message is no event, and any other body is known by its message", () => {
  expect([S3_TEST_EVENT, snsNotification(S3_TEST_EVENT)].map(delivered)).toEqual([undefined, undefined]);
  const fallback = { source: 'sqs', event_id: 'm' } as const;
  const nearMisses = fc.constantFrom('{"Records":[]}', '{"Records":[null]}', '{"id":7}', '{"torpor_event_id":""}', '');
  const bodies = fc.oneof(fc.string(), fc.json(), nearMisses);
  fc.assert(
    fc.property(bodies, (body) => void expect(identify(body, fallback)).toEqual(fallback)),
    { seed: 1 },
  );
});

test('sources are read, and a wrong one is named', () => {
  expect([...parseSources('a_b=one, c.fifo=acct-x1/two')]).toEqual([
    ['a_b', { account_id: 'acct-operator', trigger: 'one' }],
    ['c.fifo', { account_id: 'acct-x1', trigger: 'two' }],
  ]);
  for (const wrong of ['a', 'a=', '=b', 'a=B', 'a=x/b', 'https://sqs/1/a=b']) {
    expect(() => parseSources(wrong)).toThrow(`"${wrong}" must be`);
  }
  expect(() => parseSources('a=b,a=c')).toThrow('twice');
});

test("a signature matches the Standard Webhooks libraries' test vector", () => {
  const secret = 'whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw';
  const headers = signedHeaders([secret], 'msg_p5jXN8AQM9LWM0D4loKWxJek', '{"test": 2432232314}', 1614265330_000);
  expect(headers['webhook-signature']).toBe('v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=');
});
