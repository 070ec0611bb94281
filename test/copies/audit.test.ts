import { expect, test } from 'vitest';
import { runMetering } from '../../functions/workers/metering/worker.ts';
import { trimTrail } from '../../shared/store/audit.ts';
import { DAY_MS } from '../../shared/units.ts';
import { useApiWorlds } from '../services/world.ts';
import { forkAsTrigger, TRIGGER_ID } from './support.ts';

const newWorld = useApiWorlds();

async function copiesOf(world, { id }) {
  const { data } = await world.call('GET', `/v1/sandboxes/${id}/events`);
  return data.filter(({ type }) => type !== 'transition');
}

test("every checkpoint and fork is in its source's trail once, with who made it", async () => {
  const world = await newWorld();
  const source = await world.create();
  const checkpoint = await world.order(source, 'snapshots');
  const snapshot_id = checkpoint.id;
  const keyed = () => world.send('POST', `/v1/sandboxes/${source.id}/fork`, {}, { 'Idempotency-Key': 'k' });
  const fork = await keyed();
  await keyed();
  const batch = await world.order(source, 'forks', { count: 2, start_paused: true });
  const started = await world.create({ snapshot_id });
  const triggered = await forkAsTrigger(world, { snapshot_id });

  const actor = source.created_by;
  const forked = ({ id }) => ({ type: 'fork', cause: 'fork', copy_id: id, actor });
  expect(await copiesOf(world, source)).toMatchObject([
    { type: 'checkpoint', copy_id: snapshot_id, actor },
    { ...forked(fork.data), request_id: fork.headers.get('x-request-id') },
    ...batch.toSorted((a, b) => (a.id < b.id ? -1 : 1)).map(forked),
    { type: 'fork', cause: 'create', copy_id: started.id, snapshot_id, actor },
    { type: 'fork', cause: 'create', copy_id: triggered.id, snapshot_id, actor: TRIGGER_ID },
  ]);
  expect((await world.call('GET', `/v1/sandboxes/${source.id}/events?type=checkpoint`)).data).toHaveLength(1);
  expect(await copiesOf(world, started)).toEqual([]);
});

test('a copy that is refused leaves no entry', async () => {
  const world = await newWorld({ host: { total_mib: 256 } });
  const source = await world.create();
  expect((await world.send('POST', `/v1/sandboxes/${source.id}/fork`)).status).toBe(503);
  expect(await copiesOf(world, source)).toEqual([]);
});

test('a trail keeps its newest copies, and one that a late copy reopens is deleted again', async () => {
  const world = await newWorld();
  const source = await world.create();
  await world.order(source, 'snapshots');
  const { id: snapshot_id } = await world.order(source, 'snapshots');
  await trimTrail(world.table, source.id, 1);
  expect(await copiesOf(world, source)).toMatchObject([{ copy_id: snapshot_id }]);

  const trailItems = async () => (await world.scan()).filter(({ pk }) => pk === `EVENTS#${source.id}`);
  await world.call('DELETE', `/v1/sandboxes/${source.id}`);
  await world.table.delete({ pk: `EVENTS#${source.id}`, sk: 'ENDED' });
  const late = await world.create({ snapshot_id });
  expect((await copiesOf(world, source)).at(-1)).toMatchObject({ copy_id: late.id });
  await runMetering(world, Date.now() + 31 * DAY_MS);
  expect(await trailItems()).toEqual([]);
});

test("a rollback enters its undo checkpoint, and a rollback to another sandbox's checkpoint is a copy of that one", async () => {
  const world = await newWorld();
  const source = await world.create();
  const fork = await world.order(source, 'fork');
  const { id: snapshot_id } = await world.order(fork, 'snapshots');
  const { undo_snapshot_id } = await world.order(source, 'rollback', { snapshot_id });

  expect((await copiesOf(world, source)).at(-1)).toMatchObject({ type: 'checkpoint', copy_id: undo_snapshot_id });
  const copy = { type: 'fork', cause: 'rollback', copy_id: source.id, snapshot_id };
  expect(await copiesOf(world, fork)).toMatchObject([{ type: 'checkpoint' }, copy]);
});
