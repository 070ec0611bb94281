// Items that stay due, however many, keep no other work from being done.
import fc from 'fast-check';
import { afterEach, expect, test, vi } from 'vitest';
import { advanceDrain, orderDrain } from '../../functions/control/placement/drain.ts';
import { getTally, watchAccount } from '../../functions/control/store/credit.ts';
import { inFairOrder } from '../../functions/workers/due-keys.ts';
import { runMetering } from '../../functions/workers/metering/worker.ts';
import { sweep } from '../../functions/workers/sweeper.ts';
import { mapLimit } from '../../shared/async.ts';
import { shardOf } from '../../shared/aws/shards.ts';
import { log } from '../../shared/log.ts';
import { endLease } from '../../shared/store/hosts.ts';
import { ARRIVALS_DUE, arrivalKey } from '../../shared/store/ledger.ts';
import { sandboxKey } from '../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { HOUR_MS, SECOND_MS } from '../../shared/units.ts';
import { T0, tampered, useWorlds } from '../billing/support.ts';
import { eventually } from '../support/stack.ts';
import { addHost, moved, runningOn } from './support.ts';

const newWorld = useWorlds();
afterEach(() => vi.restoreAllMocks());

const times = (count, make) => mapLimit(Array.from({ length: count }), 16, (_, index) => make(index));
const statusesOf = ({ table }, items) => mapLimit(items, 8, async ({ id }) => (await getSandbox(table, id)).status);

/** The world's services, on a table that cannot read the items whose partition keys `isBroken` picks. */
function unreadable(world, isBroken) {
  vi.spyOn(log, 'warn').mockImplementation(() => {});
  const table = tampered(world.table, (_, call) => call());
  table.get = (key) => (isBroken(key.pk) ? Promise.reject(new Error('unreadable')) : world.table.get(key));
  return { ...world.services, table };
}

test('a shard full of stuck sandboxes hides neither a dead host nor a sandbox whose time is up', async () => {
  const world = await newWorld();
  const account = await world.account();
  const lost = await runningOn(world, account, await addHost(world, 'a', 1024));
  const expired = await world.sandbox(account, { created_at: Date.now() - HOUR_MS, destroy_after_seconds: 60 });
  for (const due_pk of new Set([shardOf('DUE', 'a'), shardOf('DUE', expired.id)])) {
    await times(500, (index) => world.table.put({ ...sandboxKey(`stuck-${due_pk}-${index}`), due_pk, due_at: index }));
  }
  await moved(world, lost, []);
  await endLease(world.table, 'a', { leaseId: 'lease' });
  await sweep(unreadable(world, (pk) => pk.includes('stuck')));
  expect(await statusesOf(world, [lost, expired])).toEqual(['error', 'destroyed']);
});

test('a dead host is swept while every lane of the sweeper waits on a sandbox', async () => {
  const world = await newWorld();
  const lost = await moved(world, await runningOn(world, await world.account(), await addHost(world, 'a', 1024)), []);
  await times(40, (index) => world.table.put({ ...sandboxKey(`slow-${index}`), due_pk: 'DUE#0', due_at: index }));
  await times(40, (index) => world.table.put({ ...sandboxKey(`slow-b${index}`), due_pk: 'DUE#3', due_at: index }));
  await endLease(world.table, 'a', { leaseId: 'lease' });
  let release;
  const released = new Promise((resolve) => {
    release = () => resolve(undefined);
  });
  const table = tampered(world.table, (_, call) => call());
  table.get = (key) => (key.pk.includes('slow') ? released : world.table.get(key));
  const sweeping = sweep({ ...world.services, table });
  await eventually(async () => (await statusesOf(world, [lost]))[0] === 'error').finally(release);
  await sweeping;
});

test.for([
  ['the loss of their host', 'error', ({ table }) => endLease(table, 'a', { leaseId: 'lease' }), sweep],
  ['a lack of credit', 'pausing', ({ table }, account) => watchAccount(table, account.id), runMetering],
])('sandboxes that cannot be read do not shield the others from %s', async ([, status, prepare, work]) => {
  const world = await newWorld();
  const [account, host] = await Promise.all([world.account(), addHost(world, 'a', 8192)]);
  const items = [];
  // The open run has long since used up the credit.
  while (items.length < 20) {
    items.push(await moved(world, await runningOn(world, account, host, { run: { number: 1, started_at: T0 } }), []));
  }
  await prepare(world, account);
  const broken = items.splice(0, 10).map(({ pk }) => pk);
  expect(await work(unreadable(world, (pk) => broken.includes(pk)))).toMatchObject({ failed: 1 });
  expect(await statusesOf(world, items)).toEqual(Array(10).fill(status));
});

test('moves that are stuck do not keep a drain from the other sandboxes', async () => {
  const world = await newWorld();
  const [account, host] = await Promise.all([world.account(), addHost(world, 'a', 8192)]);
  await times(4, () => runningOn(world, account, host, { status: 'pausing', leaving: true }));
  const item = await runningOn(world, account, host);
  await advanceDrain(world.services, await orderDrain(world.services, 'a'), 3 * SECOND_MS);
  expect(await statusesOf(world, [item])).toEqual(['pausing']);
});

test("an account whose runs cannot be filed does not hide another's", async () => {
  const world = await newWorld();
  const account = await world.account();
  const sandbox = await world.sandbox(account);
  await world.ran(sandbox, 1, T0, T0 + HOUR_MS);
  const due_pk = shardOf(ARRIVALS_DUE, sandbox.id);
  await times(2000, (index) => world.table.put({ ...arrivalKey('stuck', `${index}`), due_pk, due_at: index }));
  await runMetering(unreadable(world, (pk) => pk.includes('stuck')));
  expect((await getTally(world.table, account.id)).spent).toBe(5_000_000);
});

test('a fair order has every item once, begins with both ends, and gives the middle a turn', () => {
  const property = fc.property(fc.nat(200), (length) => {
    const items = Array.from({ length }, (_, index) => index);
    const order = inFairOrder(items);
    expect(order.toSorted((a, b) => a - b)).toEqual(items);
    if (length > 1) expect(order.slice(0, 2)).toEqual([0, length - 1]);
  });
  fc.assert(property, { seed: 1 });
  const items = Array.from({ length: 20 }, (_, index) => index);
  expect(new Set(Array.from({ length: 2000 }, () => inFairOrder(items).slice(0, 3)).flat()).size).toBe(20);
});
