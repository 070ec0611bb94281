// Triggers on real services, with no host.
import { expect, test } from 'vitest';
import { changeRun, getRun, RUN_LEASE_MS } from '../../functions/control/store/trigger-runs.ts';
import { findTrigger, scheduledAt } from '../../functions/control/store/triggers.ts';
import { REQUEUE_WAIT_MAX_MS, requeueOverdue } from '../../functions/workers/triggers/due.ts';
import { ingestBatch } from '../../functions/workers/triggers/intake.ts';
import { leaveSeat, takeSeat } from '../../functions/workers/triggers/lane.ts';
import { readQueue } from '../../functions/workers/triggers/reader.ts';
import { processRun, processRunBatch } from '../../functions/workers/triggers/run.ts';
import { parseSources } from '../../functions/workers/triggers/sources.ts';
import { START_WITHIN_MS } from '../../functions/workers/triggers/target.ts';
import { DAY_MS, HOUR_MS, MINUTE_MS } from '../../shared/units.ts';
import { EVENT_MAX_BYTES } from '../../shared/wire/triggers.ts';
import { dieAfter } from '../billing/support.ts';
import { eventually } from '../support/stack.ts';
import { S3_TEST_EVENT, s3Notification, sqsRecord } from './shapes.ts';
import { openQueue, useEventWorlds } from './support.ts';

const newWorld = useEventWorlds();
const JOB = '/v1/triggers/job';

async function withTrigger(fields = {}) {
  const world = await newWorld();
  const account = await world.account();
  const sandbox = await world.sandbox(account);
  const request = { name: 'job', sandbox_id: sandbox.id, command: { cmd: 'true' }, ...fields };
  const trigger = await account.call('POST', '/v1/triggers', request);
  const sources = parseSources(`in=${account.id}/job,in.fifo=${account.id}/job,orphan=${account.id}/none`);
  return {
    ...world,
    ...{ account, sandbox, request, trigger, sources, runMessages: world.runs },
    fire: (body = {}) => account.call('POST', `${JOB}/runs`, body),
    runs: async (query = '') => (await account.call('GET', `${JOB}/runs${query}`)).data,
    view: ({ id }) => account.call('GET', `${JOB}/runs/${id}`),
    item: ({ id }) => getRun(world.table, account.id, id),
    takeIn: async (Records, table = world.table) =>
      (await ingestBatch({ ...world.services, table }, sources, { Records })).batchItemFailures.map(
        ({ itemIdentifier }) => itemIdentifier,
      ),
    attend: ({ id }, laterMs = 0) =>
      processRun(
        world.services,
        { account_id: account.id, run_id: id },
        new AbortController().signal,
        Date.now() + laterMs,
      ),
  };
}

test('a trigger is made, found by name or id, changed and deleted, and shows no value of its environment', async () => {
  const { account, trigger, request, sandbox } = await withTrigger({ command: { cmd: 'run', env: { TOKEN: 'hush' } } });
  expect(trigger).toMatchObject({ after: 'pause', max_concurrent: 1, timeout_seconds: 900, enabled: true });
  expect(trigger.command).toEqual({ cmd: 'run', env: ['TOKEN'] });
  expect(await account.call('GET', `/v1/triggers/${trigger.id}`)).toEqual(trigger);
  expect((await account.answer('POST', '/v1/triggers', request)).status).toBe(409);
  const changed = await account.call('PATCH', JOB, { after: 'keep', sandbox_id: sandbox.id });
  expect((await account.call('GET', '/v1/triggers')).data).toEqual([{ ...trigger, after: 'keep' }]);
  await account.call('DELETE', JOB);
  expect((await account.answer('GET', `/v1/triggers/${changed.id}`)).status).toBe(404);
});

test('what no run could do is refused at once, by its field', async () => {
  const { account, request } = await withTrigger();
  const env = Object.fromEntries(Array.from({ length: 61 }, (_, n) => [`V${n}`, '']));
  const fork = { snapshot_id: 'snap-none' };
  for (const [fields, status, complaint] of [
    [{ fork }, 400, 'not both'],
    [{ sandbox_id: undefined }, 400, 'is required'],
    [{ sandbox_id: undefined, fork }, 404, 'no such snapshot'],
    [{ name: 'trg-a' }, 400, 'name must'],
    [{ every_seconds: 59 }, 400, 'at least 60'],
    [{ command: { cmd: 'a', env } }, 400, 'must leave room'],
    [{ command: { cmd: 'a', args: ['x'.repeat(40_000)] } }, 400, 'command must be at most'],
  ]) {
    const { data, ...answer } = await account.answer('POST', '/v1/triggers', { ...request, name: 'b', ...fields });
    expect([answer.status, data.message]).toEqual([status, expect.stringContaining(complaint)]);
  }
  expect((await account.answer('PATCH', JOB, { fork })).data.message).toContain('wakes a sandbox');
});

test('no account reaches the trigger of another, by the API or by what it sends to a queue', async () => {
  const world = await withTrigger();
  const { account, trigger, request } = world;
  const other = await world.operator();
  const run = await world.fire();
  for (const [method, path] of [
    ['GET', ''],
    ['DELETE', ''],
    ['POST', '/runs'],
    ['GET', `/runs/${run.id}`],
  ]) {
    expect((await other.answer(method, `/v1/triggers/${trigger.id}${path}`)).status).toBe(404);
  }
  expect((await other.answer('POST', '/v1/triggers', request)).data.message).toBe('There is no such sandbox.');

  const naming = JSON.stringify({
    v: 1,
    account_id: account.id,
    trigger_id: trigger.id,
    trigger: 'job',
    run_id: 'run-x',
  });
  const unbound = sqsRecord('unbound', naming);
  expect(await world.takeIn([unbound])).toEqual([unbound.messageId]);
  const garbage = sqsRecord('runs', 'x');
  expect(await processRunBatch(world.services, { Records: [sqsRecord('runs', naming), garbage] })).toEqual({
    batchItemFailures: [{ itemIdentifier: garbage.messageId }],
  });
  // Nor does a copy of it under a key that a host may write.
  const copy = scheduledAt({ ...(await findTrigger(world.table, account.id, 'job')), every_seconds: 60 }, 0);
  await world.table.put({ ...copy, pk: 'EVENTS#copy' });
  await world.dispatch();
  expect(await world.runs()).toHaveLength(1);
});

test('a batch reports only its failures, and on a FIFO queue all that follow one', async () => {
  const { takeIn, runs } = await withTrigger();
  const tooLarge = 'x'.repeat(EVENT_MAX_BYTES + 1);
  const mixed = [
    sqsRecord('in', 'a'),
    sqsRecord('orphan', 'b'),
    sqsRecord('in', tooLarge),
    sqsRecord('in', S3_TEST_EVENT),
  ];
  expect(await takeIn(mixed)).toEqual([mixed[1].messageId, mixed[2].messageId]);
  const ordered = ['c', tooLarge, 'd'].map((body) => sqsRecord('in.fifo', body));
  expect(await takeIn(ordered)).toEqual([ordered[1].messageId, ordered[2].messageId]);
  expect((await runs()).map(({ event_id }) => event_id).sort()).toEqual(
    [mixed[0].messageId, ordered[0].messageId].sort(),
  );
});

test('deliveries that race, or whose worker dies, make one run with the whole event', async () => {
  const { takeIn, runs, view, fire, table, runMessages } = await withTrigger();
  for (const writes of [0, 1, 2]) {
    const body = s3Notification({ key: `${writes}` });
    await dieAfter(table, writes, (dying) => takeIn([sqsRecord('in', body)], dying));
    expect(await takeIn(Array.from({ length: 4 }, () => sqsRecord('in', body)))).toEqual([]);
    const run = await fire({ event: JSON.parse(body) });
    expect(run).toMatchObject({ duplicate: true, source: 's3', status: 'queued' });
    expect((await view(run)).event).toBe(body);
    expect((await runMessages.drain()).map(({ run_id }) => run_id)).toContain(run.id);
  }
  const named = { messageAttributes: { torpor_event_id: { stringValue: 'mine' } } };
  await takeIn([sqsRecord('in', 'a', named), sqsRecord('in', 'b', named)]);
  expect((await fire({ event_id: 'mine' })).duplicate).toBe(true);
  expect(await runs()).toHaveLength(4);
});

test('the local reader deletes what was taken in, and leaves the rest to the dead-letter queue', async () => {
  const { sqs, deadLetters, services, account, runs } = await withTrigger();
  const RedrivePolicy = JSON.stringify({ deadLetterTargetArn: deadLetters.arn, maxReceiveCount: 1 });
  const [good, bad] = await Promise.all(
    [1, 2].map(() => openQueue(sqs, undefined, { RedrivePolicy, VisibilityTimeout: '1' })),
  );
  const sources = parseSources(`${good.name}=${account.id}/job,${bad.name}=none`);
  await good.send('"good"', { MessageAttributes: { torpor_event_id: { DataType: 'String', StringValue: 'named' } } });
  await bad.send('"bad"');
  const stop = new AbortController();
  const readers = [good, bad].map(({ client, name }) =>
    readQueue(client, { name }, (batch) => ingestBatch(services, sources, batch), stop.signal),
  );
  await eventually(async () => (await bad.send('"wakes the poll"')) && (await deadLetters.drain()).includes('bad'));
  stop.abort();
  await Promise.all(readers);
  expect(await runs()).toMatchObject([{ event_id: 'named' }]);
  expect(await good.drain()).toEqual([]);
});

test('a run waits for room and says so, and fails when its time is up', async () => {
  const { fire, attend, view, deadLetters, runs } = await withTrigger();
  const run = await fire({ event: '\uffff"'.repeat(50_000) });
  await attend(run);
  expect(await view(run)).toMatchObject({ status: 'queued', reason: expect.stringMatching(/host/i) });
  await attend(run, START_WITHIN_MS + 1);
  expect(await runs('?status=failed')).toMatchObject([
    { reason: expect.stringContaining('could not start within 6 hours') },
  ]);
  expect(await deadLetters.drain()).toMatchObject([{ run_id: run.id, event_left_out: true }]);
});

test('a run fails for a sandbox that is gone or in error, and is skipped for a trigger that is off', async () => {
  const { fire, attend, view, account, edit, sandbox, deadLetters, start } = await withTrigger();
  const outcome = async (run) => (await attend(run)) ?? view(run);
  const early = await fire();
  await account.call('PATCH', JOB, { enabled: false });
  expect([(await outcome(early)).status, (await fire()).status]).toEqual(['skipped', 'skipped']);
  expect(await deadLetters.drain()).toEqual([]);

  await account.call('PATCH', JOB, { enabled: true });
  await start(sandbox, Date.now());
  await edit(sandbox.id, { status: 'error', reason: 'Its VM died.' });
  expect(await outcome(await fire())).toMatchObject({
    status: 'failed',
    reason: expect.stringContaining('Its VM died.'),
  });
  expect((await account.call('GET', `/v1/sandboxes/${sandbox.id}`)).status).toBe('error');
  await edit(sandbox.id, { status: 'destroying' });
  expect((await outcome(await fire({ event: '\uffff' }))).reason).toContain('destroying');
  expect((await deadLetters.drain()).map(({ event }) => event).sort()).toEqual(['', '\uffff']);
});

test('seats are limited, the last to leave ends the sandbox, and a stale seat holds up neither', async () => {
  const { fire, item, table } = await withTrigger({ max_concurrent: 2 });
  const runs = await Promise.all([1, 2, 3, 4].map(async () => item(await fire())));
  const got = await Promise.all(runs.map((run) => takeSeat(table, run)));
  const [[a, b], [c, d]] = [true, false].map((seated) => runs.filter((_run, index) => got[index] === seated));
  expect(got.filter(Boolean)).toHaveLength(2);
  const endings = [];
  const mark = (run, fields) => changeRun(table, run, () => fields);
  const leave = async (run, owes) => {
    const next = await leaveSeat(table, run, owes, async (ending) => {
      endings.push([ending, await takeSeat(table, a)]);
    });
    await mark(run, { left: true });
    return next.length;
  };
  for (const run of [a, b]) await mark(run, { seated: true });
  expect([await leave(a, 'pause'), await leave(b, undefined), endings]).toEqual([1, 2, []]);

  // A worker that stalled seats a run that has left.
  for (const run of [a, c, d]) expect(await takeSeat(table, await mark(run, { seated: true }))).toBe(true);
  await leave(c, undefined);
  await takeSeat(table, b);
  await leave(d, undefined);
  expect(endings).toEqual([['pause', false]]);
});

test('the dispatcher queues an overdue run again, and deletes it with its event after 14 days', async () => {
  const { fire, runMessages, dispatch, account, attend, runs, item, table } = await withTrigger();
  const run = await fire({ event: 'x' });
  await runMessages.drain();
  await dispatch();
  expect(await runMessages.drain()).toEqual([]);
  await dispatch(RUN_LEASE_MS);
  expect(await runMessages.drain()).toEqual([{ v: 1, account_id: account.id, run_id: run.id }]);

  await account.call('PATCH', JOB, { enabled: false });
  await attend(run);
  const { pk } = await item(run);
  await dispatch(13 * DAY_MS);
  expect(await runs(`?before=${new Date(Date.parse(run.created_at) + 1).toISOString()}`)).toHaveLength(1);
  expect(await runs(`?before=${run.created_at}`)).toEqual([]);
  await dispatch(14 * DAY_MS);
  expect(await table.collect({ partition: pk })).toEqual([]);
});

test('a waiting run is queued less often as it ages, and still gets a seat as soon as one is left', async () => {
  const { fire, item, attend, view, runMessages, services, account } = await withTrigger();
  const [first, second] = [await fire(), await fire()];
  // With no host, the first keeps the only seat while it waits for room.
  for (const run of [first, second]) await attend(run);
  const waitAtAge = async (run, ageMs) => {
    const { pk, sk, created_at } = await item(run);
    await requeueOverdue(services, { pk, sk }, created_at + ageMs);
    return (await item(run)).due_at - created_at - ageMs;
  };
  expect(await waitAtAge(second, RUN_LEASE_MS)).toBe(RUN_LEASE_MS);
  for (const [ageMs, longestMs] of [
    [4 * MINUTE_MS, 4 * MINUTE_MS],
    [HOUR_MS, REQUEUE_WAIT_MAX_MS],
  ]) {
    const waitMs = await waitAtAge(second, ageMs);
    expect(waitMs).toBeGreaterThanOrEqual(longestMs / 2);
    expect(waitMs).toBeLessThanOrEqual(longestMs);
  }
  expect(await waitAtAge(first, HOUR_MS)).toBe(RUN_LEASE_MS);

  await runMessages.drain();
  await account.call('PATCH', JOB, { enabled: false });
  await attend(first);
  expect((await runMessages.drain()).map(({ run_id }) => run_id)).toContain(second.id);
  await attend(second);
  expect((await view(second)).status).toBe('skipped');
});

test('a schedule fires once for each time, however many dispatchers see it, and once for all that were missed', async () => {
  const { dispatch, runs, account, trigger, view } = await withTrigger({ every_seconds: 600 });
  await dispatch();
  expect(await runs()).toEqual([]);
  await Promise.all([dispatch(35 * MINUTE_MS), dispatch(35 * MINUTE_MS)]);
  await dispatch(35 * MINUTE_MS);
  const [run, ...more] = await runs();
  expect([JSON.parse((await view(run)).event).time, more]).toEqual([trigger.next_run_at, []]);
  const { next_run_at } = await account.call('GET', JOB);
  expect(Date.parse(next_run_at) - Date.parse(trigger.next_run_at)).toBe(30 * MINUTE_MS);
  expect((await account.call('PATCH', JOB, { every_seconds: null })).next_run_at).toBeUndefined();
  await dispatch(DAY_MS);
  expect(await runs()).toHaveLength(1);
});
