import { randomBytes } from 'node:crypto';
import fc from 'fast-check';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { usageOf } from '../../functions/control/billing/usage.ts';
import { balanceOf, getTally, hasCredit, roughBooks } from '../../functions/control/store/credit.ts';
import { addRateCard, costOf, rateCards } from '../../functions/control/store/rates.ts';
import { listActive } from '../../functions/control/store/recent-runs.ts';
import { fileBatch } from '../../functions/workers/metering/filing.ts';
import { runMetering } from '../../functions/workers/metering/worker.ts';
import { log } from '../../shared/log.ts';
import { arrivalsOf, filedOf } from '../../shared/store/ledger.ts';
import { flushFollowUps, getSandbox } from '../../shared/store/sandboxes.ts';
import { DAY_MS, HOUR_MS } from '../../shared/units.ts';
import { dieAfter, stallingAfter, sum, T0, tampered, useWorlds } from './support.ts';

const SEED = Number(process.env.TORPOR_TEST_SEED ?? 6);
const CASES = Number(process.env.TORPOR_TEST_CASES ?? 15);
const START = 500_000_000;
const FIRST_CARD = { effective_at: 0, vcpu_hour: 4_000_000, gib_hour: 1_000_000 };
const SIZES = {
  's-0.25vcpu-512mb': { quarterCpus: 1n, quarterGibs: 2n },
  's-2vcpu-4gb': { quarterCpus: 8n, quarterGibs: 16n },
};

const newWorld = useWorlds();
beforeEach(() => void vi.spyOn(log, 'warn').mockImplementation(() => {}));
afterEach(() => vi.restoreAllMocks());

/** What should have been billed by `now`, worked out from the bare runs. */
function owed({ runs, cards }, now) {
  const costs = runs.flatMap(({ shape, from, to = now }) =>
    cards.map((card, index) => {
      const ms = Math.min(to, now, cards[index + 1]?.effective_at ?? now) - Math.max(from, card.effective_at);
      const { quarterCpus, quarterGibs } = SIZES[shape];
      const hourly = quarterCpus * BigInt(card.vcpu_hour) + quarterGibs * BigInt(card.gib_hour);
      return Number((BigInt(Math.max(0, ms)) * hourly) / BigInt(4 * HOUR_MS));
    }),
  );
  return { running_ms: sum(runs.map(({ from, to = now }) => to - from)), microcredits: sum(costs) };
}

const which = fc.nat(1);
const rate = fc.nat(9_999_999);
const step = fc.oneof(
  { weight: 6, arbitrary: fc.record({ do: fc.constant('start or stop'), which }) },
  { weight: 3, arbitrary: fc.record({ do: fc.constant('flush'), which, writes: fc.nat(12) }) },
  { weight: 2, arbitrary: fc.record({ do: fc.constant('flush an old copy'), pick: fc.nat() }) },
  { weight: 4, arbitrary: fc.record({ do: fc.constant('work and die'), writes: fc.nat(8) }) },
  { weight: 2, arbitrary: fc.record({ do: fc.constant('work and stall'), calls: fc.nat(12) }) },
  { weight: 1, arbitrary: fc.record({ do: fc.constant('read and stall'), calls: fc.nat(4) }) },
  { weight: 2, arbitrary: fc.record({ do: fc.constant('release'), pick: fc.nat() }) },
  { weight: 1, arbitrary: fc.record({ do: fc.constant('set rates'), vcpu_hour: rate, gib_hour: rate }) },
);
const wait = fc.oneof(fc.integer({ min: 1, max: 2000 }), fc.integer({ min: 1, max: 18 * HOUR_MS }));

test('the ledger is exact whatever is doubled, reordered, dropped, stalled or cut short', async () => {
  const history = fc.array(fc.tuple(wait, step), { minLength: 20, maxLength: 30 });
  const cuts = fc.array(fc.double({ min: 0, max: 1, noNaN: true }), { minLength: 1, maxLength: 3 });
  const property = fc.asyncProperty(history, cuts, async (steps, shares) => {
    const world = await newWorld();
    const { table } = world;
    const account = await world.account();
    const sandboxes = await Promise.all(Object.keys(SIZES).map((shape) => world.sandbox(account, { shape })));
    const model = { runs: [], cards: [FIRST_CARD] };
    const copies = [];
    const stalled = [];
    let now = T0;

    const usage = (query, from = table, at = now) => usageOf(from, account.id, { from: T0, ...query }, at);
    const check = async () => {
      const expected = owed(model, now);
      expect(await usage()).toMatchObject(expected);
      expect(await balanceOf(table, account.item, now)).toBe(START - expected.microcredits);
    };
    const stall = async (calls, work) => {
      const slow = stallingAfter(table, calls);
      const done = work(slow.table);
      stalled.push(() => Promise.all([done, slow.release()]));
      await Promise.race([slow.stalled, done]);
    };
    const actions = {
      async 'start or stop'({ which }) {
        const { id, shape } = sandboxes[which];
        const open = model.runs.find((run) => run.id === id && run.to === undefined);
        if (open) open.to = now;
        else model.runs.push({ id, shape, from: now });
        copies.push(await (open ? world.stop({ id }, now) : world.start({ id }, now)));
      },
      flush: ({ which, writes }) =>
        dieAfter(table, writes, async (dying) => flushFollowUps(dying, await getSandbox(table, sandboxes[which].id))),
      'flush an old copy': ({ pick }) => copies.length > 0 && flushFollowUps(table, copies[pick % copies.length]),
      'work and die': ({ writes }) =>
        dieAfter(table, writes, (dying) => runMetering({ ...world.services, table: dying }, now)),
      'work and stall': ({ calls }) => stall(calls, (slow) => fileBatch(slow, account.id)),
      'read and stall'({ calls }) {
        const expected = owed(model, now);
        return stall(calls, async (slow) => expect(await usage({}, slow)).toMatchObject(expected));
      },
      release: ({ pick }) => stalled.splice(pick % (stalled.length || 1), 1)[0]?.(),
      async 'set rates'({ vcpu_hour, gib_hour }) {
        model.cards.push({ effective_at: now, vcpu_hour, gib_hour });
        await addRateCard(table, { vcpu_hour, gib_hour }, 'test', now);
      },
    };
    for (const [index, [ms, action]] of steps.entries()) {
      now += ms;
      await actions[action.do](action);
      if (action.do.startsWith('work') || action.do === 'release' || index % 4 === 0) await check();
    }

    // The sweeper comes for the follow-ups that were dropped, and at last a worker lives to the end.
    for (const { id } of sandboxes) await flushFollowUps(table, await getSandbox(table, id));
    expect(await runMetering(world.services, now)).toEqual({ failed: 0 });
    for (const release of stalled) await release();
    await check();
    const closed = model.runs.filter(({ to }) => to !== undefined);
    expect(await arrivalsOf(table, account.id)).toEqual([]);
    expect((await getTally(table, account.id)).spent).toBe(owed({ ...model, runs: closed }, now).microcredits);
    for (const { id } of sandboxes) {
      const filed = (await filedOf(table, account.id, id)).map((entry) => [entry.started_at, entry.ended_at]);
      expect(filed).toEqual(closed.filter((run) => run.id === id).map(({ from, to }) => [from, to]));
    }

    const edges = [T0, ...shares.map((share) => T0 + Math.round(share * (now - T0))), now].sort((a, b) => a - b);
    const splits = [
      await Promise.all(edges.slice(1).map((to, index) => usage({ from: edges[index], to }))),
      await Promise.all(sandboxes.map(({ id }) => usage({ sandbox_id: id }))),
      (await usage({ bucket: 'hour', group_by: 'shape' })).rows,
    ];
    for (const parts of splits) {
      const total = (name) => sum(parts.map((part) => part[name]));
      expect({ running_ms: total('running_ms'), microcredits: total('microcredits') }).toEqual(owed(model, now));
    }
  });
  await fc.assert(property, { seed: SEED, numRuns: CASES, endOnFailure: true });
});

/** Three runs that between them touch three days, waiting to be filed. */
async function threeArrivals(world) {
  const account = await world.account();
  const sandbox = await world.sandbox(account);
  const hours = [1, 2, 20, 50, 60, 61];
  const enter = () =>
    Promise.all(
      [0, 1, 2].map((n) => world.ran(sandbox, n + 1, T0 + hours[2 * n] * HOUR_MS, T0 + hours[2 * n + 1] * HOUR_MS)),
    );
  await enter();
  const expected = { running_ms: 32 * HOUR_MS, microcredits: 32 * 5_000_000 };
  const usage = (table) => usageOf(table, account.id, { from: T0 });
  const check = async () => {
    expect(await usage(world.table)).toMatchObject(expected);
    expect(await balanceOf(world.table, account.item)).toBe(START - expected.microcredits);
  };
  return { account, enter, expected, usage, check };
}

test('a worker may die after any number of writes, and the runs may then all arrive again', async () => {
  const world = await newWorld();
  let writes = 0;
  for (let died = true; died; writes++) {
    const { account, enter, check } = await threeArrivals(world);
    died = await dieAfter(world.table, writes, (table) => runMetering({ ...world.services, table }));
    await check();
    await enter();
    await check();
    await runMetering(world.services);
    await check();
    expect(await arrivalsOf(world.table, account.id)).toEqual([]);
  }
  // The charge, three pages, three entries, the tally again and three deletions.
  expect(writes - 1).toBe(11);
});

test('a worker or a reader may stall at any call while another worker does everything', async () => {
  const world = await newWorld();
  const slowWork = {
    worker: (table, { account }) => fileBatch(table, account.id),
    usage: async (table, { usage, expected }) => expect(await usage(table)).toMatchObject(expected),
    balance: async (table, { account, expected }) =>
      expect(await balanceOf(table, account.item)).toBe(START - expected.microcredits),
  };
  for (const work of Object.values(slowWork)) {
    for (let calls = 0, stalled = true; stalled; calls++) {
      const arrivals = await threeArrivals(world);
      const slow = stallingAfter(world.table, calls);
      const done = work(slow.table, arrivals);
      stalled = await Promise.race([slow.stalled.then(() => true), done.then(() => false)]);
      while (await fileBatch(world.table, arrivals.account.id));
      slow.release();
      await done;
      if (work === slowWork.worker) await arrivals.check();
    }
  }
});

test('an index that still shows a filed run as open does not have it counted twice', async () => {
  const world = await newWorld();
  const account = await world.account();
  const sandbox = await world.sandbox(account);
  await world.start(sandbox, T0);
  const stale = await listActive(world.table, account.id);
  await flushFollowUps(world.table, await world.stop(sandbox, T0 + HOUR_MS));
  await runMetering(world.services);

  const lagging = tampered(world.table, (_kind, call, query) =>
    query?.partition.startsWith('ACTIVE#') ? stale : call(),
  );
  expect(await usageOf(lagging, account.id, { from: T0 })).toMatchObject({ running_seconds: 3600, credits: 5 });
  expect(await balanceOf(lagging, account.item)).toBe(START - 5_000_000);
  const books = await roughBooks(lagging, account.id);
  expect(await hasCredit(lagging, account.item, await rateCards(world.table), books)).toBe(true);
});

test('a rate card that lands after a run was charged does not reprice it', async () => {
  const world = await newWorld();
  const { check } = await threeArrivals(world);
  await runMetering(world.services);
  await addRateCard(world.table, { vcpu_hour: 1, gib_hour: 1 }, 'test', T0);
  await check();
});

test('runs with the largest labels are filed, over several pages of one day', async () => {
  const world = await newWorld();
  const account = await world.account();
  const labels = Array.from({ length: 63 }, (_, index) => [`k${index}`, randomBytes(768).toString('base64')]);
  for (let count = 0; count < 10; count++) {
    const own = labels.map(([key]) => [key, randomBytes(768).toString('base64')]);
    await world.ran(await world.sandbox(account, { labels: count === 0 ? labels : own }), 1, T0, T0 + HOUR_MS);
  }
  expect(await runMetering(world.services)).toEqual({ failed: 0 });
  expect(await arrivalsOf(world.table, account.id)).toEqual([]);
  expect(await usageOf(world.table, account.id, { from: T0 })).toMatchObject({ credits: 50 });
  const one = Object.fromEntries(labels.slice(0, 1));
  expect(await usageOf(world.table, account.id, { from: T0, labels: one })).toMatchObject({ credits: 5 });
});

test('entering runs and events touches no key of an account', async () => {
  const world = await newWorld();
  const sandbox = await world.sandbox(await world.account());
  await world.start(sandbox, T0);
  const item = await world.stop(sandbox, T0 + 1);
  const spies = ['get', 'put', 'update', 'delete', 'query'].map((name) => vi.spyOn(world.table, name));
  await flushFollowUps(world.table, item);
  const keys = spies.flatMap((spy) => spy.mock.calls.map(([key]) => key.pk ?? key.partition));
  expect(new Set(keys.map((key) => key.split('#')[0]))).toEqual(new Set(['ARRIVALS', 'EVENTS', 'HOST', 'SANDBOX']));
});

test('the cost of a run is the sum of its parts, at any rates and for any length', () => {
  const moment = fc.integer({ min: T0, max: T0 + 400 * DAY_MS });
  const dear = fc.nat(10_000_000_000);
  const cards = fc.array(fc.record({ effective_at: moment, vcpu_hour: dear, gib_hour: dear }), { maxLength: 4 });
  const property = fc.property(fc.array(moment, { minLength: 3, maxLength: 8 }), cards, (moments, later) => {
    const edges = moments.toSorted((a, b) => a - b);
    const all = [FIRST_CARD, ...later.toSorted((a, b) => a.effective_at - b.effective_at)];
    const entry = { started_at: edges[0], ended_at: edges.at(-1), cpu_pct: 25, mem_mib: 512 };
    const parts = edges.slice(1).map((to, index) => costOf(entry, all, { from: edges[index], to }));
    const runs = [{ shape: 's-0.25vcpu-512mb', from: edges[0] }];
    expect(sum(parts)).toBe(owed({ runs, cards: all }, edges.at(-1)).microcredits);
  });
  fc.assert(property, { seed: SEED, numRuns: 500 });
});
