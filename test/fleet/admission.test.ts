import { expect, test } from 'vitest';
import { withinQuota } from '../../functions/control/billing/admission.ts';
import { relocate } from '../../functions/control/placement/drain.ts';
import { advanceFork } from '../../functions/control/sandboxes/checkpoint-pins.ts';
import { watchAccount, watchKey } from '../../functions/control/store/credit.ts';
import { runMetering } from '../../functions/workers/metering/worker.ts';
import { sweep } from '../../functions/workers/sweeper.ts';
import { newId } from '../../shared/ids.ts';
import { checkpointKey } from '../../shared/store/checkpoints.ts';
import { endLease, getHost } from '../../shared/store/hosts.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { DAY_MS, MINUTE_MS } from '../../shared/units.ts';
import { tampered, useWorlds } from '../billing/support.ts';
import { addHost, moved, roomOn, runningOn, SMALL, savedState } from './support.ts';

const newWorld = useWorlds();

async function setUp() {
  const world = await newWorld();
  const [operator, account, host] = await Promise.all([world.operator(), world.account(), addHost(world, 'a', 2048)]);
  const path = `/v1/accounts/${account.id}`;
  return {
    ...{ world, account, host },
    read: ({ id }) => getSandbox(world.table, id),
    watch: () => world.table.get(watchKey(account.id)),
    takeCredit: () => operator.call('POST', `${path}/grants`, { credits: -500 }),
    setQuota: (limit) => operator.call('PATCH', `${path}/quotas`, { concurrent_sandboxes: limit }),
  };
}

const DRAINED = [
  { status: 'pausing', leaving: true },
  { status: 'paused', owner: undefined },
];

/** Each gives a sandbox that a worker is about to start, and the step that starts it. */
const STARTS = {
  async 'a drain'({ world, account, host }) {
    const item = await moved(world, await runningOn(world, account, host), DRAINED);
    return { item, step: () => relocate(world.services, item), started: 'resuming' };
  },
  async 'a fork that waited for its snapshot'({ world, account, host }) {
    const [id, source] = [newId('sb'), newId('snap')];
    const ready = { id: source, status: 'ready', purpose: 'fork', saved: savedState(), shared: [], disk_mib: 10240 };
    await world.table.advance({ ...checkpointKey(source), generation: 0, ...ready });
    const owner = await roomOn(world, host, id);
    const item = await world.sandbox(account, { id, shape: SMALL, status: 'forking', source, owner });
    return { item, step: () => advanceFork(world.services, item), started: 'creating' };
  },
};

test.for(Object.keys(STARTS))('%s starts a sandbox under the watch of the meter', async (kind) => {
  const fleet = await setUp();
  await fleet.setQuota(1);
  const { item, step, started } = await STARTS[kind](fleet);
  await step();
  expect((await fleet.read(item)).status).toBe(started);
  expect(await fleet.watch()).toBeDefined();
});

test.for(
  Object.keys(STARTS).flatMap((kind) => [
    [kind, 'no credit left'],
    [kind, 'may run 1 sandboxes at once'],
  ]),
)('%s leaves a sandbox paused and whole, with the reason "%s"', async ([kind, words]) => {
  const fleet = await setUp();
  const { world, account, host } = fleet;
  const { item, step } = await STARTS[kind](fleet);
  await runningOn(world, account, host);
  await (words.includes('credit') ? fleet.takeCredit() : fleet.setQuota(1));
  await step();
  const after = await fleet.read(item);
  expect(after).toMatchObject({ status: 'paused', reason: expect.stringContaining(words), saved: expect.anything() });
  expect([after.owner, after.leaving, after.due_at]).toEqual([undefined, undefined, undefined]);
  expect((await getHost(world.table, 'a')).free_mib).toBe(2048 - 256);
});

test('two workers that move one sandbox into the last room do not leave it paused', async () => {
  const { world, account, host, read } = await setUp();
  const { item } = await STARTS['a drain']({ world, account, host });
  const isSandbox = (key) => key?.pk === item.pk;
  for (let count = 0; count < 7; count++) await runningOn(world, account, host);
  let rival;
  let storeOrder;
  // The first worker has the room, and stores its order only once the second has been refused and looks again.
  const rivalLooks = new Promise((resolve) => {
    storeOrder = resolve;
  });
  const slow = tampered(world.table, async (kind, call) => {
    if (kind === 'write' && !rival && (await getHost(world.table, 'a')).free_mib === 0) {
      const table = tampered(world.table, (_, next) => next());
      table.get = async (key, ...rest) => {
        if (isSandbox(key)) {
          storeOrder();
          await first;
        }
        return world.table.get(key, ...rest);
      };
      rival = relocate({ ...world.services, table }, item);
      await Promise.race([rival, rivalLooks]);
    }
    return call();
  });
  const first = relocate({ ...world.services, table: slow }, item);
  await first;
  expect(rival).toBeDefined();
  await rival;
  expect((await read(item)).status).toBe('resuming');
});

test.for([
  ['is being moved by a drain', ({ world }, item) => moved(world, item, DRAINED)],
  ['is not yet stopped for its pause', ({ world }, item) => moved(world, item, [{ status: 'pausing' }])],
  [
    'carries on if its lost host returns',
    async ({ world }) => {
      await endLease(world.table, 'a', { leaseId: 'lease' });
      await sweep(world.services, Date.now() + MINUTE_MS);
    },
  ],
])('a sandbox that %s keeps its slot and its watch', async ([, change]) => {
  const fleet = await setUp();
  const { world, account, host } = fleet;
  await watchAccount(world.table, account.id);
  await change(fleet, await runningOn(world, account, host));
  for (const days of [1, 2]) await runMetering(world.services, Date.now() + days * DAY_MS);
  expect(await fleet.watch()).toBeDefined();

  await fleet.setQuota(1);
  // No host has room for this shape, so a create that is admitted is refused for that.
  const { status, data } = await account.answer('POST', '/v1/sandboxes', { shape: 's-8vcpu-16gb' });
  expect([status, data.quota]).toEqual([429, 'concurrent_sandboxes']);
});

test('the meter keeps its watch when the index misses a sandbox now and then', async () => {
  const { world, account, host, watch } = await setUp();
  await watchAccount(world.table, account.id);
  await runningOn(world, account, host);
  const hides = (query) => ['by_activity', 'by_standing'].includes(query?.index);
  const blind = { ...world.services, table: tampered(world.table, (_, call, query) => (hides(query) ? [] : call())) };
  for (const [day, services] of [blind, world.services, blind].entries()) {
    await runMetering(services, Date.now() + (day + 1) * DAY_MS);
    expect(await watch()).toBeDefined();
  }
});

test('a sandbox that runs with no watch on its account is found, and paused when the credit is gone', async () => {
  const { world, account, host, read, takeCredit } = await setUp();
  const item = await runningOn(world, account, host);
  await takeCredit();
  await runMetering(world.services);
  expect(await read(item)).toMatchObject({ status: 'pausing', ordered: { cause: 'out of credit' } });
});

test('two calls that wake one sandbox hold its slot until both are done', async () => {
  const { world, account, setQuota } = await setUp();
  await setQuota(1);
  const start = (id, order) =>
    withinQuota({ table: world.table, actor: account.key, requestId: newId('req') }, [id], order);
  const { id } = await world.sandbox(account);
  let second;
  let endSecond;
  const secondEnded = new Promise((resolve) => {
    endSecond = resolve;
  });
  // The first call ends without starting it, while the second is still on its way.
  await start(
    id,
    () =>
      new Promise((admitted) => {
        second = start(id, () => {
          admitted();
          return secondEnded;
        });
      }),
  );
  await expect(start(newId('sb'), async () => 'started')).rejects.toMatchObject({ code: 'too_many_requests' });
  endSecond();
  await second;
  expect(await start(newId('sb'), async () => 'started')).toBe('started');
});
