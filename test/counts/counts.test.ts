import fc from 'fast-check';
import { expect, test } from 'vitest';
import { accountMetrics } from '../../functions/control/billing/account-metrics.ts';
import { getCounts, totalsOf } from '../../functions/control/store/totals.ts';
import { INDEX_LAG_MS, settleBatch } from '../../functions/workers/bookkeeping/settle.ts';
import { runBookkeeping } from '../../functions/workers/bookkeeping/worker.ts';
import { mapLimit } from '../../shared/async.ts';
import { isFinal, STATUSES } from '../../shared/lifecycle.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { HOUR_MS } from '../../shared/units.ts';
import { dieAfter, stallingAfter, sum, T0, tampered, useWorlds } from '../billing/support.ts';

const newWorld = useWorlds();
let clock = Date.now();
/** Each reading is late enough that nobody waits for the index. */
const later = () => {
  clock += INDEX_LAG_MS;
  return clock;
};
const settle = async (table, { id }) => {
  while (await settleBatch(table, id, later));
};

function truthOf(items) {
  const listed = items.filter(({ builds }) => !builds);
  const bytes = (name) => sum(listed.map(({ status, traffic }) => (isFinal(status) ? 0 : (traffic?.[name] ?? 0))));
  const count = (status) => [status, listed.filter((item) => item.status === status).length];
  const statuses = Object.fromEntries(STATUSES.map(count));
  return { statuses, egress_bytes: bytes('used_bytes'), ingress_bytes: bytes('ingress_bytes') };
}

async function advance(world, item, verb, at) {
  const traffic = { used_bytes: (item.traffic?.used_bytes ?? 0) + 7, ingress_bytes: at % 5 };
  if (isFinal(item.status)) return item;
  if (verb === 'destroy') {
    await world.edit(item.id, { status: 'destroying' }, at);
    return world.edit(item.id, { status: 'destroyed' }, at);
  }
  if (item.status === 'paused') return world.start(item, at);
  await world.edit(item.id, { traffic }, at);
  return world.stop(item, at);
}

test('totals and metrics are exact through any changes, whichever write the bookkeeper dies at', async () => {
  const world = await newWorld();
  const verbs = ['create', 'create', 'build', 'toggle', 'toggle', 'toggle', 'destroy', 'settle', 'settle', 'settle'];
  const steps = fc.array(fc.tuple(fc.constantFrom(...verbs), fc.nat(6)), { minLength: 40, maxLength: 40 });
  for (const run of fc.sample(steps, { seed: 9, numRuns: 2 })) {
    const account = await world.account();
    const items = [];
    for (const [hour, [verb, n]] of run.entries()) {
      const at = T0 + hour * HOUR_MS;
      const index = n % items.length;
      if (verb === 'settle') await dieAfter(world.table, n, (table) => settle(table, account));
      else if (verb === 'build') items.push(await world.sandbox(account, { builds: 'tpl' }));
      else if (verb === 'create' || !items[index]) items.push(await world.sandbox(account, { created_at: at }));
      else items[index] = await advance(world, items[index], verb, at);
      expect(await totalsOf(world.table, account.id)).toMatchObject(truthOf(items));
    }

    const window = { from: T0 + 12 * HOUR_MS, to: T0 + 28 * HOUR_MS };
    const listed = items.filter(({ builds }) => !builds);
    const within = (name) => listed.filter((item) => item[name] >= window.from && item[name] < window.to).length;
    const lived = listed.filter((item) => item.created_at < window.to && !(item.destroyed_at < window.from));
    const egress = sum(lived.map(({ traffic }) => traffic?.used_bytes ?? 0));
    const expected = { spawned: within('created_at'), destroyed: within('destroyed_at'), bandwidth_bytes: { egress } };
    expect((await accountMetrics(world.table, account.id, window)).window).toMatchObject(expected);
    await settle(world.table, account);
    expect((await accountMetrics(world.table, account.id, window)).window).toMatchObject(expected);
    const { unsettled, ...totals } = await totalsOf(world.table, account.id);
    expect([totals, unsettled.filter(({ owner }) => !owner)]).toEqual([truthOf(items), []]);
  }
});

test('a bookkeeper that stalls at any call counts nothing twice when it goes on', async () => {
  const world = await newWorld();
  for (let calls = 1, stalled = true; stalled; calls++) {
    const account = await world.account();
    const items = [await world.sandbox(account), await world.sandbox(account)];
    const slow = stallingAfter(world.table, calls);
    const first = settle(slow.table, account);
    stalled = await Promise.race([slow.stalled.then(() => true), first.then(() => false)]);
    await settle(world.table, account);
    items[0] = await advance(world, items[0], 'destroy', T0);
    await settle(world.table, account);
    slow.release();
    await first;
    await settle(world.table, account);
    expect(await getCounts(world.table, account.id)).toMatchObject(truthOf(items));
    expect((await totalsOf(world.table, account.id)).unsettled).toEqual([]);
  }
});

test('once settled, a page, whoami and the metrics read no more of a larger account', async () => {
  const world = await newWorld();
  let read = 0;
  world.services.table = {
    ...tampered(world.table, (_kind, call) => call()),
    collect: world.table.collect,
    async *query(query) {
      for await (const item of world.table.query(query)) {
        read++;
        yield item;
      }
    },
  };
  const readsWith = async (count) => {
    const account = await world.account();
    const ids = Array.from({ length: count }, (_, n) => `sb-00${`${count}${n}`.padStart(24, '0')}`);
    await mapLimit(ids, 8, (id) => world.sandbox(account, { id }));
    const hosted = await world.start({ id: ids[0] }, T0);
    for (let pass = 0; pass < 2; pass++)
      expect(await runBookkeeping(world, later() + HOUR_MS * pass)).toEqual({ failed: 0 });
    expect((await getSandbox(world.table, hosted.id)).generation).toBe(hosted.generation);

    read = 0;
    const stats = { running: 1, paused: count - 1, other: 0, total: count };
    expect((await account.call('GET', '/v1/whoami')).stats).toEqual(stats);
    expect((await account.call('GET', '/v1/metrics')).current).toMatchObject({ running: 1, paused: count - 1 });
    for (const [filter, total] of Object.entries({ '': count, '&status=paused': count - 1, '&status=running': 1 })) {
      expect((await account.call('GET', `/v1/sandboxes?limit=5${filter}`)).pagination.total).toBe(total);
    }
    const reads = read;
    const last = await account.call('GET', `/v1/sandboxes?limit=5&offset=${count - 2}`);
    expect([last.data.map(({ id }) => id), last.pagination.total]).toEqual([
      ids.toSorted().slice(0, 2).reverse(),
      count,
    ]);
    return reads;
  };
  const reads = [await readsWith(10), await readsWith(60)];
  expect(reads[0]).toBeGreaterThan(10);
  expect(reads[1]).toBe(reads[0]);
});
