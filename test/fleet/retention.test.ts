// What becomes of the items of sandboxes that have ended.
import { afterEach, expect, test, vi } from 'vitest';
import { runBookkeeping } from '../../functions/workers/bookkeeping/worker.ts';
import { runMetering } from '../../functions/workers/metering/worker.ts';
import { runMigration } from '../../functions/workers/migration/worker.ts';
import { families } from '../../shared/family.ts';
import { newId } from '../../shared/ids.ts';
import { log } from '../../shared/log.ts';
import { deleteTrail } from '../../shared/store/audit.ts';
import { checkpointKey, deleteCheckpoint, withCheckpointKeys } from '../../shared/store/checkpoints.ts';
import { claim, claimant, nameKey } from '../../shared/store/claims.ts';
import { recordSample } from '../../shared/store/samples.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { DAY_MS, HOUR_MS } from '../../shared/units.ts';
import { dieAfter, iso, T0, useWorlds } from '../billing/support.ts';
import { moved, savedState } from './support.ts';

const newWorld = useWorlds();
afterEach(() => {
  vi.unstubAllEnvs();
  vi.restoreAllMocks();
});

const END = T0 + DAY_MS;
const DESTROYED = [{ status: 'destroying' }, { status: 'destroyed' }];

async function setUp() {
  const world = await newWorld();
  const account = await world.account();
  let passes = 0;
  return {
    world,
    account,
    ended: async (fields, edits = DESTROYED) => moved(world, await world.sandbox(account, fields), edits, END),
    /** A pass of the workers, this many days after the sandboxes ended and a minute later than the last pass. */
    async work(days, table = world.table) {
      const now = END + days * DAY_MS + passes++ * 60_000;
      await runMetering({ ...world.services, table }, now);
      await runBookkeeping({ table }, now);
    },
    async listed(query = '') {
      const { data, pagination } = await account.call('GET', `/v1/sandboxes?${query}`);
      expect(pagination.total).toBe(data.length);
      return data.map(({ id }) => id).sort();
    },
  };
}

test('ended sandboxes are deleted after 30 days, and every report of them stays as it was', async () => {
  const { world, account, ended, work, listed } = await setUp();
  const living = await world.sandbox(account);
  const traffic = { used_bytes: 7, ingress_bytes: 9 };
  const destroyed = await ended({ name: 'gone', labels: [['team', 'a']], traffic });
  const failed = await ended({ status: 'creating' }, [{ status: 'failed' }]);
  const builder = await ended({ builds: 'tpl' });
  for (const item of [destroyed, builder]) await world.ran(item, 1, T0, T0 + HOUR_MS);
  await recordSample(world.table, destroyed.id, { at: T0, memory_bytes: 1, cpu_millicores: 1 });
  await claim(world.table, nameKey(account.id, 'gone'), living.id);

  const window = { from: iso(T0), to: iso(T0 + 2 * DAY_MS) };
  const reports = () =>
    Promise.all([
      ...['sandbox', 'shape', 'label:team'].map((group_by) => account.usage({ ...window, group_by })),
      ...[destroyed, failed, builder].map(({ id }) => account.usage({ sandbox_id: id, to: window.to })),
      account.call('GET', `/v1/metrics?${new URLSearchParams(window)}`).then((metrics) => metrics.window),
      account.call('GET', `/v1/metrics/timeseries?${new URLSearchParams(window)}`),
      account.call('GET', '/v1/whoami').then(({ credits }) => credits),
    ]);
  await work(29.9);
  expect(await listed()).toHaveLength(3);
  const before = await reports();
  expect(before).toContainEqual(expect.objectContaining({ sandbox_id: destroyed.id, running_seconds: 3600 }));
  expect(before).toContainEqual(expect.objectContaining({ spawned: 3, bandwidth_bytes: { egress: 7, ingress: 9 } }));

  await work(30);
  for (const { id } of [destroyed, failed, builder]) {
    for (const kind of ['SANDBOX', 'EVENTS', 'SAMPLES']) {
      expect(await world.table.collect({ partition: `${kind}#${id}` })).toEqual([]);
    }
  }
  expect(await world.table.collect({ partition: `RETENTION#${account.id}` })).toEqual([]);
  expect(await reports()).toEqual(before);
  expect([await listed(), await listed('status=destroyed'), await listed('status=failed')]).toEqual([
    [living.id],
    [],
    [],
  ]);
  expect(await claimant(world.table, nameKey(account.id, 'gone'))).toBe(living.id);
  expect((await account.answer('GET', `/v1/sandboxes/${destroyed.id}`)).status).toBe(404);
  const stranger = await world.account();
  expect((await stranger.answer('GET', `/v1/usage?sandbox_id=${destroyed.id}`)).status).toBe(404);
});

test.for([
  [2, 30],
  [90, 90],
])('with trails kept for %i days an item is kept for %i', async ([trailDays, itemDays]) => {
  vi.stubEnv('TORPOR_AUDIT_RETENTION_DAYS', `${trailDays}`);
  const { ended, work, listed } = await setUp();
  const { id } = await ended();
  await work(itemDays - 0.1);
  expect(await listed()).toEqual([id]);
  await work(itemDays);
  expect(await listed()).toEqual([]);
});

test('an ended sandbox stays while a living sandbox or a checkpoint descends from it', async () => {
  const { world, account, ended, work, listed } = await setUp();
  const root = await ended();
  const middle = await ended({ forked_from: root.id });
  const source = await ended({ forked_from: root.id });
  await ended({ forked_from: middle.id });
  const leaf = await world.sandbox(account, { forked_from: middle.id, saved: savedState() });
  const id = newId('snap');
  const checkpoint = { id, account_id: account.id, sandbox_id: source.id, purpose: 'user', status: 'ready' };
  await world.table.advance(withCheckpointKeys({ ...checkpointKey(id), ...checkpoint, generation: 0, created_at: T0 }));
  const tree = async () =>
    families((await account.call('GET', '/v1/sandboxes')).data, [{ ...checkpoint, created_at: iso(T0) }]);
  const before = await tree();

  await work(30);
  expect(await listed()).toEqual([root.id, middle.id, source.id, leaf.id]);
  expect(await tree()).toEqual(before);
  await deleteCheckpoint(world.table, id);
  await work(31);
  expect(await listed()).toEqual([root.id, middle.id, leaf.id]);
  await moved(world, leaf, DESTROYED, END + 31 * DAY_MS);
  await work(32);
  expect(await listed()).toEqual([leaf.id]);
});

test('sandboxes whose trails an earlier release has deleted are found by the migration, and go too', async () => {
  const { world, ended, work } = await setUp();
  const items = [await ended(), await ended({ builds: 'tpl' })];
  const stored = async () => (await Promise.all(items.map(({ id }) => getSandbox(world.table, id)))).filter(Boolean);
  for (const { id } of items) await deleteTrail(world.table, id);
  await work(40);
  expect(await stored()).toHaveLength(2);
  await runMigration(world.services);
  await work(40);
  expect(await stored()).toEqual([]);
});

test('an item that still holds a run is kept until the ledger has it', async () => {
  const { world, ended, work } = await setUp();
  const item = await ended();
  const follow_ups = [{ id: newId(), kind: 'bill', number: 1, started_at: T0, ended_at: END }];
  await world.table.advance({ ...item, follow_ups });
  await work(30);
  expect(await getSandbox(world.table, item.id)).toMatchObject({ follow_ups });
  await moved(world, item, []);
  await work(30);
  expect(await getSandbox(world.table, item.id)).toBeUndefined();
});

test('workers that die between any two writes, or run at once, take each sandbox out of the totals once', async () => {
  vi.spyOn(log, 'warn').mockImplementation(() => {});
  const { world, account, ended, work, listed } = await setUp();
  const { id } = await world.sandbox(account);
  const due = END + 40 * DAY_MS;
  let died = true;
  for (let writes = 0; died; writes++) {
    await Promise.all([ended(), ended()]);
    await runMetering(world.services, due);
    // The clock is too early for deletions here, and far enough on for the counts not to wait for the index.
    await work(1);
    await work(1);
    died = await dieAfter(world.table, writes, (table) => runBookkeeping({ table }, due));
    await Promise.all([runBookkeeping(world, due), runBookkeeping(world, due)]);
    expect(await listed()).toEqual([id]);
  }
});
