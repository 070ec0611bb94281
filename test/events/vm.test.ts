import { createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { OPERATOR_ACCOUNT_ID } from '../../functions/control/store/accounts.ts';
import { getRun, RUN_LEASE_MS, recordArrival } from '../../functions/control/store/trigger-runs.ts';
import { findTrigger } from '../../functions/control/store/triggers.ts';
import { processRun } from '../../functions/workers/triggers/run.ts';
import { deadLetterName, Queues } from '../../shared/aws/queues.ts';
import { Table } from '../../shared/aws/table.ts';
import { keyFileSecrets } from '../../shared/secrets/key-file.ts';
import { signingKey } from '../../shared/tickets.ts';
import { EVENT_MAX_BYTES } from '../../shared/wire/triggers.ts';
import { dieAfter } from '../billing/support.ts';
import { eventually, handle, startStack } from '../support/stack.ts';
import { S3_TEST_EVENT, s3Notification } from './shapes.ts';
import { idleQueues, openQueue, startBus } from './support.ts';

let stack;
let bus;
let sandbox;
let services;
let deadLetters;

const script = (text) => ({ cmd: 'bash', args: ['-c', text] });
const createTrigger = (fields) => stack.api.call('POST', '/v1/triggers', fields);
const fire = (name, body = {}) => stack.api.call('POST', `/v1/triggers/${name}/runs`, body);
const runsOf = async (name) => (await stack.api.call('GET', `/v1/triggers/${name}/runs`)).data;
const view = (name, id) => stack.api.call('GET', `/v1/triggers/${name}/runs/${id}`);
const ended = (name, { id }) =>
  eventually(async () => {
    const run = await view(name, id);
    return run.ended_at && run;
  });

/** A run for which no message is sent, so that only the test's own workers attend to it. */
async function quietRun(name, event) {
  const trigger = await findTrigger(services.table, OPERATOR_ACCOUNT_ID, name);
  const { run } = await recordArrival(services.table, trigger, { source: 'api', event_id: event, event });
  const attend = ({ table = services.table, signal = new AbortController().signal, laterMs = 0 } = {}) =>
    processRun({ ...services, table }, { account_id: run.account_id, run_id: run.id }, signal, Date.now() + laterMs);
  return { id: run.id, attend, item: () => getRun(services.table, run.account_id, run.id) };
}

beforeAll(async () => {
  bus = await startBus();
  stack = await startStack({
    flags: ['--trigger-sources', 'uploads=on-upload', '--event-bus', 'lifecycle'],
    env: { TORPOR_EVENTBRIDGE_ENDPOINT: bus.url },
  });
  sandbox = await stack.create({ auto_resume: false, checkpoint_interval_seconds: 0 });
  deadLetters = await openQueue(stack.address('sqs'), deadLetterName(stack.name));
  const { ticket_keys } = JSON.parse(readFileSync(join(stack.dataDir, 'torpor.json'), 'utf8'));
  services = {
    table: new Table(stack.address('dynamodb'), stack.name),
    queues: new Queues(stack.address('sqs')),
    eventQueues: (await idleQueues(stack.address('sqs'))).eventQueues,
    secrets: keyFileSecrets(join(stack.dataDir, 'secrets.key')),
    ticketKey: signingKey(ticket_keys.privateKey),
  };
});
afterAll(async () => {
  await stack?.destroyAll();
  await stack?.remove();
  bus?.close();
});

test('an S3 event wakes a paused sandbox and runs the command once, though it is delivered twice', async () => {
  const command = script('cat >>/root/seen; echo >>/root/seen; echo "$TORPOR_TRIGGER $TORPOR_EVENT_SOURCE"');
  await createTrigger({ name: 'on-upload', sandbox_id: sandbox.id, command });
  await sandbox.pause();
  const queue = await openQueue(stack.address('sqs'), 'uploads');
  const [first, second] = [s3Notification(), s3Notification({ sequencer: '0055AED6DCD90281E6' })];

  await Promise.all([S3_TEST_EVENT, first, first].map((body) => queue.send(body)));
  const run = await ended('on-upload', await eventually(async () => (await runsOf('on-upload'))[0]));
  expect(run).toMatchObject({ status: 'succeeded', exit_code: 0, stdout: 'on-upload s3\n', event: first });
  expect((await sandbox.view()).status).not.toBe('running');

  // The same once more, now that it has ended, and behind it a later write of the same object.
  await queue.send(first);
  await queue.send(second);
  await ended('on-upload', await eventually(async () => (await runsOf('on-upload')).find(({ id }) => id !== run.id)));
  await sandbox.reach('paused');
  await sandbox.resume();
  expect(await sandbox.sh('cat /root/seen')).toBe(`${first}\n${second}`);
  expect(await runsOf('on-upload')).toHaveLength(2);
});

test('the bus is told of every transition, those that a host wrote too', async () => {
  const trail = (await sandbox.call('GET', '/events?limit=500')).data.filter(({ type }) => type === 'transition');
  const told = () => new Map(bus.entries.map((entry) => [JSON.parse(entry.Detail).id, entry]));
  await eventually(() => trail.every(({ id }) => told().has(`evt-${id}`)));
  for (const { id, to } of trail) {
    expect(told().get(`evt-${id}`)).toMatchObject({
      EventBusName: 'lifecycle',
      Source: 'torpor',
      DetailType: `sandbox.${to}`,
    });
  }
  expect(trail.filter(({ to, cause }) => to === 'resuming' && cause === 'trigger')).toHaveLength(2);
});

test('a burst takes turns in one sandbox, which is paused once, after the last', async () => {
  const command = script('mkdir /run/mine && until [ -e /run/go ]; do sleep 0.2; done && rmdir /run/mine');
  const trigger = await createTrigger({ name: 'burst', sandbox_id: sandbox.id, command });
  const runs = await Promise.all([1, 2, 3].map(() => fire('burst')));
  await sandbox.sh('until [ -e /run/mine ]; do sleep 0.2; done; touch /run/go');
  for (const run of runs) expect((await ended('burst', run)).status).toBe('succeeded');
  await sandbox.reach('paused');
  const { data } = await sandbox.call('GET', '/events?limit=500');
  expect(data.filter(({ actor, to }) => actor === trigger.id && to === 'pausing')).toHaveLength(1);
  await sandbox.resume();
});

test('a worker that dies at any of its writes leaves a command that runs exactly once', async () => {
  await createTrigger({ name: 'once', sandbox_id: sandbox.id, after: 'keep', command: script('cat >>/root/once') });
  let writes = 0;
  for (let died = true; died; writes++) {
    const run = await quietRun('once', `${writes}\n`);
    died = await dieAfter(services.table, writes, (table) => run.attend({ table }));
    await Promise.all([1, 2].map(() => run.attend({ laterMs: RUN_LEASE_MS })));
    expect(await ended('once', run)).toMatchObject({ status: 'succeeded' });
  }
  expect(writes).toBeGreaterThan(8);
  expect((await sandbox.sh('cat /root/once')).split('\n')).toEqual(Array.from({ length: writes }, (_, n) => `${n}`));
  const { processes } = await sandbox.call('GET', '/processes');
  expect(processes.filter(({ state }) => state === 'running')).toEqual([]);
});

test('a command outlasts its worker and a pause, and the next worker sees it end', async () => {
  const command = script('echo begun >>/root/long; until [ -e /run/end ]; do sleep 0.2; done; echo done');
  await createTrigger({ name: 'long', sandbox_id: sandbox.id, after: 'keep', command });
  const run = await quietRun('long', 'x');
  const handOver = new AbortController();
  const first = run.attend({ signal: handOver.signal });
  await eventually(async () => (await run.item()).released);
  handOver.abort();
  await first;
  expect(await view('long', run.id)).toMatchObject({ status: 'running' });
  await sandbox.pause();

  const second = run.attend();
  await sandbox.reach('running');
  await sandbox.sh('touch /run/end');
  await second;
  expect(await ended('long', run)).toMatchObject({ status: 'succeeded', stdout: 'done\n' });
  expect(await sandbox.sh('cat /root/long')).toBe('begun');
});

test('a fork from a checkpoint reads the largest event whole, as another user, and is destroyed', async () => {
  const { id: snapshot_id } = await sandbox.call('POST', '/snapshots', {});
  const command = {
    ...script('sha256sum; whoami; echo "$0|$WORD"; test -e /run/end'),
    user: 'nobody',
    env: { WORD: '$(x)' },
  };
  command.args.push('"a b"');
  await createTrigger({ name: 'forked', fork: { snapshot_id, labels: { team: 'a' } }, command });
  const trigger = await findTrigger(services.table, OPERATOR_ACCOUNT_ID, 'forked');
  const event = 'é\n\0ab😀cdefg\n'.repeat(EVENT_MAX_BYTES / 16);
  expect(Buffer.byteLength(event)).toBe(EVENT_MAX_BYTES);
  const { run } = await recordArrival(services.table, trigger, { source: 'sqs', event_id: 'large', event });
  await processRun(services, { account_id: run.account_id, run_id: run.id }, new AbortController().signal);

  const outcome = await ended('forked', run);
  const stdout = `${createHash('sha256').update(event).digest('hex')}  -\nnobody\n"a b"|$(x)\n`;
  expect(outcome).toMatchObject({ status: 'succeeded', stdout });
  expect(await handle(stack.api, outcome.sandbox_id).reach('destroyed')).toMatchObject({
    snapshot_id,
    labels: { team: 'a', 'torpor.trigger': 'forked', 'torpor.run': run.id },
  });
});

test('a command that fails, is missing or runs out of time is recorded, and reaches the dead-letter queue', async () => {
  const cases = {
    exits: [{ command: script('seq 100000; echo why >&2; exit 3') }, { exit_code: 3, stderr: 'why\n' }],
    missing: [{ command: { cmd: 'no-such-program' } }, { exit_code: 127, stderr: expect.stringMatching(/not found/) }],
    nowhere: [
      { command: { cmd: 'true', cwd: '/nowhere' } },
      { reason: expect.stringMatching(/\/nowhere does not exist/) },
    ],
    slow: [
      { command: { cmd: 'sleep', args: ['600'] }, timeout_seconds: 1 },
      { timed_out: true, signal: 'SIGTERM' },
    ],
  };
  for (const [name, [fields, expected]] of Object.entries(cases)) {
    await createTrigger({ name, sandbox_id: sandbox.id, after: 'keep', ...fields });
    const run = await ended(name, await fire(name, { event: { name } }));
    expect(run).toMatchObject({ status: 'failed', ...expected });
    if (name === 'exits') expect([run.stdout.length, run.stdout.slice(-7)]).toEqual([4096, '100000\n']);
    expect(await deadLetters.drain()).toMatchObject([
      {
        v: 1,
        type: 'run.failed',
        trigger_name: name,
        run_id: run.id,
        reason: run.reason,
        event: JSON.stringify({ name }),
      },
    ]);
  }
});
