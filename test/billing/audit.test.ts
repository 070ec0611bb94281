import { afterEach, expect, test, vi } from 'vitest';
import { runMetering } from '../../functions/workers/metering/worker.ts';
import { log } from '../../shared/log.ts';
import { ACTIONS_KEPT, recordAction, TEXT_KEPT_CHARS, trimTrail } from '../../shared/store/audit.ts';
import { recordSample } from '../../shared/store/samples.ts';
import { flushFollowUps } from '../../shared/store/sandboxes.ts';
import { DAY_MS, HOUR_MS } from '../../shared/units.ts';
import { EventView } from '../../shared/wire/usage.ts';
import { dieAfter, iso, T0, useWorlds } from './support.ts';

const newWorld = useWorlds();
afterEach(() => {
  vi.unstubAllEnvs();
  vi.restoreAllMocks();
});

async function withSandbox(fields) {
  const world = await newWorld();
  const account = await world.account();
  const sandbox = await world.sandbox(account, fields);
  const events = (query = '') => account.call('GET', `/v1/sandboxes/${sandbox.id}/events?${query}`);
  const command = (at, cmd) =>
    recordAction(world.table, sandbox.id, {
      type: 'command',
      at,
      actor: 'key',
      cmd,
      process_id: 'p',
      outcome: 'exited',
    });
  const story = async (query) => (await events(query)).data.map(({ cmd, to }) => cmd ?? to);
  return { world, account, sandbox, events, command, story };
}

test('events are in order of time and listed once, however late and often they were recorded', async () => {
  const { world, sandbox, events, command, story } = await withSandbox();
  const running = await world.start(sandbox, T0 + 10);
  const paused = await world.stop(sandbox, T0 + 40);
  await command(T0 + 30, 'second');
  await command(T0 + 20, 'first');
  const whole = ['paused', 'resuming', 'running', 'first', 'second', 'pausing', 'paused'];
  expect(await story()).toEqual(whole);
  for (const copy of [running, paused, running]) {
    await flushFollowUps(world.table, copy);
    expect(await story()).toEqual(whole);
  }

  const page = await events('limit=2&offset=2');
  expect(page.pagination).toEqual({ total: 7, limit: 2, offset: 2, count: 2 });
  expect(page.data.map((event) => EventView.strict().parse(event))).toMatchObject([
    { type: 'transition', from: 'resuming', to: 'running', at: iso(T0 + 10) },
    { type: 'command', cmd: 'first', actor: 'key' },
  ]);
  expect(await story('type=command&order=desc')).toEqual(['second', 'first']);
});

test('a flood of commands replaces the oldest commands and no transition, and long text is cut', async () => {
  const { world, sandbox, events, command, story } = await withSandbox();
  await flushFollowUps(world.table, sandbox);
  await command(T0 + 1, 'oldest');
  await command(T0 + 2, 'older');
  await world.table.update({ pk: `EVENTS#${sandbox.id}`, sk: 'COUNTER' }, 'SET #actions = :full', {
    values: { ':full': ACTIONS_KEPT },
  });
  await command(T0 + 3, `x${'😀'.repeat(100_000)}`);
  expect(await story()).toEqual(['paused', 'older', `x${'😀'.repeat(TEXT_KEPT_CHARS / 2 - 1)}…`]);
  expect((await events('type=command')).data.map(({ number }) => number)).toEqual([2, ACTIONS_KEPT + 1]);
});

test('a long-lived sandbox has its oldest transitions dropped', async () => {
  const { world, sandbox, command, story } = await withSandbox({ runs: 99 });
  const mark = () => world.table.get({ pk: `EVENTS#${sandbox.id}`, sk: 'LONG' });
  await command(T0 + 1, 'kept');
  await flushFollowUps(world.table, await world.start(sandbox, T0 + 2));
  expect(await mark()).toBeDefined();
  await runMetering(world.services, T0 + 3);
  expect(await mark()).toBeUndefined();
  expect(await story()).toEqual(['paused', 'kept', 'resuming', 'running']);
  await trimTrail(world.table, sandbox.id, 1);
  expect(await story()).toEqual(['kept', 'running']);
});

test.each([
  ['', 30],
  ['2', 2],
])(
  'with a retention of "%s" a trail outlives its sandbox by %i days, and usage outlives both',
  async (setting, days) => {
    vi.stubEnv('TORPOR_AUDIT_RETENTION_DAYS', setting);
    vi.spyOn(log, 'warn').mockImplementation(() => {});
    const { world, account, sandbox, command, story } = await withSandbox();
    await command(T0 + 1, 'ls');
    await recordSample(world.table, sandbox.id, { at: T0, memory_bytes: 1, cpu_millicores: 1 });
    await world.ran(sandbox, 1, T0, T0 + HOUR_MS);
    const end = T0 + 100 * DAY_MS;
    await flushFollowUps(world.table, await world.edit(sandbox.id, { status: 'destroying' }, end));
    await runMetering(world.services, end);
    await flushFollowUps(world.table, await world.edit(sandbox.id, { status: 'destroyed' }, end));

    await runMetering(world.services, end + days * DAY_MS - 1);
    expect(await story()).toEqual(['paused', 'ls', 'destroying', 'destroyed']);
    // Each of these workers dies after three writes, the fewest that schedule the item and move one unsent event.
    const expire = (table) => runMetering({ ...world.services, table }, end + days * DAY_MS);
    while (await dieAfter(world.table, 3, expire));
    for (const kind of ['EVENTS', 'SAMPLES']) {
      expect(await world.table.collect({ partition: `${kind}#${sandbox.id}` })).toEqual([]);
    }
    expect(await story()).toEqual([]);
    expect(await account.usage({ sandbox_id: sandbox.id })).toMatchObject({ running_seconds: 3600 });
  },
);
