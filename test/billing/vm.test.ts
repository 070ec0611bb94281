import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Transport } from '../../sdk/transport.ts';
import { sleep } from '../../shared/async.ts';
import { Table } from '../../shared/aws/table.ts';
import { arrivalsOf, filedOf } from '../../shared/store/ledger.ts';
import { MIB } from '../../shared/units.ts';
import { EventView } from '../../shared/wire/usage.ts';
import { eventually, handle, SHAPE, startStack } from '../support/stack.ts';
import { sum } from './support.ts';

let stack;
let table;
let account;
beforeAll(async () => {
  stack = await startStack();
  table = new Table(stack.address('dynamodb'), stack.name);
});
afterEach(async () => {
  const { data } = await account.api.call('GET', '/v1/sandboxes');
  await Promise.all(data.map(({ id }) => handle(account.api, id).destroy()));
});
afterAll(() => stack?.remove());

async function newAccount() {
  const { id, api_key } = await stack.api.call('POST', '/v1/accounts', { name: 'test' });
  const api = new Transport({ url: stack.url, apiKey: api_key });
  const usage = (query = {}) => api.call('GET', `/v1/usage?${new URLSearchParams(query)}`);
  account = { id, api, api_key, usage, whoami: () => api.call('GET', '/v1/whoami') };
  return account;
}

/** What a call gave, and the times between which it took effect. */
async function timed(call) {
  const before = Date.now();
  const result = await call();
  return { before, result, after: Date.now() };
}

function expectDuring(at, { before, after }) {
  expect(at).toBeGreaterThanOrEqual(before);
  expect(at).toBeLessThanOrEqual(after);
}

const refusal = (call) => call.then(String, ({ status, code }) => `${status} ${code}`);

test('across run, pause, wait, resume, fork and destroy, the bill is the time that was observed', async () => {
  const { id, api, usage, whoami } = await newAccount();
  const created = await timed(() => stack.create({ labels: { team: 'a' } }, api));
  const parent = created.result;
  await sleep(1200);
  const open = await timed(() => usage({ sandbox_id: parent.id }));
  expectDuring(open.result.running_ms, { before: open.before - created.after, after: open.after - created.before });

  const paused = await timed(() => parent.pause());
  const asleep = await usage();
  await sleep(1200);
  expect(await usage()).toMatchObject({ running_ms: asleep.running_ms, credits: asleep.credits });
  expect(asleep.stored_bytes).toBeGreaterThan(0);

  const fork = async (body) => handle(api, (await parent.call('POST', '/fork', body)).id);
  const unborn = await fork({ start_paused: true });
  const forked = await timed(async () => {
    const child = await fork({});
    await child.reach('running');
    return child;
  });
  const resumed = await timed(() => parent.resume());
  await sleep(1200);
  const childGone = await timed(() => forked.result.destroy());
  const parentGone = await timed(() => parent.destroy());

  const runs = await eventually(async () => {
    const filed = await Promise.all([parent, forked.result].map((sandbox) => filedOf(table, id, sandbox.id)));
    return filed.flat().length >= 3 && (await arrivalsOf(table, id)).length === 0 && filed.flat();
  });
  const observed = [
    [created, paused],
    [resumed, parentGone],
    [forked, childGone],
  ];
  expect(runs).toHaveLength(observed.length);
  for (const [index, [start, stop]] of observed.entries()) {
    expectDuring(runs[index].started_at, start);
    expectDuring(runs[index].ended_at, stop);
  }
  // The meter stopped at the freeze, not when the upload was done.
  expect(runs[0].ended_at).toBeLessThanOrEqual(Date.parse(paused.result.last_durable_at));

  const bill = await usage();
  expect(bill.running_ms).toBe(sum(runs.map((run) => run.ended_at - run.started_at)));
  expect(await usage({ sandbox_id: unborn.id })).toMatchObject({ running_ms: 0 });
  expect(Math.round((await whoami()).credits * 1e6)).toBe(500e6 - bill.microcredits);
});

test('the trail says who did what and holds no secret, and metrics wake nothing', async () => {
  const { api, api_key, whoami } = await newAccount();
  const sandbox = await stack.create({ envs: { TOKEN: 'secret-env' } }, api);
  await sandbox.exec('echo secret-argument; exit 3', { env: { OTHER: 'secret-exec-env' }, stdin: 'secret-input' });
  await sandbox.write('/root/note', 'secret-content');
  await sandbox.read('/root/note');
  const live = await eventually(async () => {
    const metrics = await sandbox.call('GET', '/metrics');
    return metrics.memory_bytes > 0 && metrics;
  });
  expect(live).toMatchObject({ memory_limit_bytes: 256 * MIB, cpu_cores_allocated: 1 });

  await sandbox.pause();
  expect(await sandbox.call('GET', '/metrics')).toMatchObject({ memory_bytes: 0 });
  const { samples } = await sandbox.call('GET', '/metrics/timeseries');
  expect(samples.some(({ cpu_cores_used }) => cpu_cores_used > 0)).toBe(true);
  await sandbox.call('GET', '/events');
  await sandbox.destroy();

  const { data } = await eventually(async () => {
    const page = await sandbox.call('GET', '/events');
    return page.data.filter(({ number }) => number).length >= 3 && page;
  });
  const actor = (await whoami()).key_id;
  const events = data.map((event) => EventView.strict().parse(event));
  expect(events.flatMap(({ to, cause }) => (to ? `${to} by ${cause}` : []))).toEqual([
    ...['creating by create', 'running by create', 'pausing by pause', 'paused by pause'],
    ...['destroying by destroy', 'destroyed by destroy'],
  ]);
  expect(events.filter(({ to }) => !to)).toMatchObject([
    { type: 'command', cmd: 'bash', exit_code: 3 },
    { type: 'transfer', direction: 'upload', path: '/root/note', bytes: 14 },
    { type: 'transfer', direction: 'download', path: '/root/note', bytes: 14 },
  ]);
  expect(new Set(events.map((event) => event.actor))).toEqual(new Set([actor]));
  const stored = JSON.stringify(await table.collect({ partition: `EVENTS#${sandbox.id}` }));
  expect(stored).not.toContain('secret-');
  expect(stored).not.toContain(api_key);
});

test('at zero credit a sandbox is paused with its state kept, and nothing starts until a grant', async () => {
  const { id, api } = await newAccount();
  const grant = (credits) => stack.api.call('POST', `/v1/accounts/${id}/grants`, { credits });
  const sandbox = await stack.create({}, api);
  await sandbox.sh('echo in memory > /dev/shm/kept');
  await grant(-500);
  await sandbox.reach('paused');
  const { data } = await sandbox.call('GET', '/events?type=transition&order=desc&limit=1');
  expect(data).toMatchObject([{ to: 'paused', actor: 'meter', cause: 'out of credit' }]);

  const starts = [stack.create({}, api), sandbox.resume(), sandbox.exec('true'), sandbox.call('POST', '/fork', {})];
  expect(await Promise.all(starts.map(refusal))).toEqual(Array(4).fill('402 out_of_credit'));
  await grant(10);
  expect(await sandbox.sh('cat /dev/shm/kept')).toBe('in memory');
});

test('the quota on sandboxes at once holds for creates, forks and wakes', async () => {
  const { id, api, whoami } = await newAccount();
  await stack.api.call('PATCH', `/v1/accounts/${id}/quotas`, { concurrent_sandboxes: 1 });
  const creates = await Promise.allSettled([1, 2, 3, 4].map(() => api.call('POST', '/v1/sandboxes', { shape: SHAPE })));
  expect(creates.flatMap(({ reason }) => reason?.status ?? [])).toEqual([429, 429, 429]);
  const first = handle(api, creates.find(({ value }) => value).value.id);
  await first.reach('running');
  expect(await refusal(first.call('POST', '/fork', {}))).toBe('429 too_many_requests');
  expect((await whoami()).stats.total).toBe(1);

  await first.pause();
  const second = await stack.create({}, api);
  expect(await refusal(first.exec('true'))).toBe('429 too_many_requests');
  await second.destroy();
  expect(await Promise.all([1, 2, 3, 4].map(() => first.sh('echo awake')))).toEqual(Array(4).fill('awake'));
});
