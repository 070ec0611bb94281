import { expect, test } from 'vitest';
import { checkpointKey } from '../../shared/store/checkpoints.ts';
import { sandboxKey } from '../../shared/store/sandbox-item.ts';
import { useApiWorlds } from '../services/world.ts';
import { forkAsTrigger } from './support.ts';

const newWorld = useApiWorlds();
const CONFINED = { egress: ['example.com'], bandwidth_quota_bytes: 5000 };

async function confinedCheckpoint() {
  const world = await newWorld();
  const source = await world.create(CONFINED);
  const { id: snapshot_id } = await world.order(source, 'snapshots');
  return { world, source, snapshot_id };
}

test('what starts from a checkpoint is confined as its source was, unless the create says otherwise', async () => {
  const { world, source, snapshot_id } = await confinedCheckpoint();
  await world.order(source, 'pause');
  await world.call('PUT', `/v1/sandboxes/${source.id}/egress`, { egress: null });

  for (const unsaid of [{}, { cold: true }, { egress: null }, { egress: [], bandwidth_quota_bytes: 0 }]) {
    expect(await world.create({ snapshot_id, ...unsaid })).toMatchObject(CONFINED);
  }
  expect(await world.create({ snapshot_id, egress: ['*'] })).toMatchObject({ ...CONFINED, egress: ['*'] });
  const unmetered = { bandwidth_quota_bytes: -1 };
  expect(await world.create({ snapshot_id, ...unmetered })).toMatchObject({ ...CONFINED, ...unmetered });

  const open = await world.create({ snapshot_id: (await world.order(source, 'snapshots')).id });
  expect(open.egress).toBeUndefined();
});

test("a sandbox takes over a fork's state only once it reaches no more than that fork did", async () => {
  const world = await newWorld();
  const source = await world.create();
  const fork = await world.call('POST', `/v1/sandboxes/${source.id}/fork`, { egress: ['example.com', 'example.org'] });
  const { id: snapshot_id } = await world.order(fork, 'snapshots');
  await world.order(source, 'pause');
  const rollBack = async (egress) => {
    await world.call('PUT', `/v1/sandboxes/${source.id}/egress`, { egress });
    const answer = world.send('POST', `/v1/sandboxes/${source.id}/rollback`, { snapshot_id });
    return (await answer).status;
  };
  expect([await rollBack(null), await rollBack(['example.com', 'example.net'])]).toEqual([409, 409]);
  expect(await rollBack(['example.com'])).toBeLessThan(300);
});

test("a trigger's fork is confined as the checkpoint's source was", async () => {
  const { world, snapshot_id } = await confinedCheckpoint();
  expect(await forkAsTrigger(world, { snapshot_id })).toMatchObject(CONFINED);
  expect(await forkAsTrigger(world, { snapshot_id, egress: ['none'] })).toMatchObject({ egress: ['none'] });
});

test("a checkpoint stored without its confinement has its source's, or reaches nothing if that is gone", async () => {
  const { world, source, snapshot_id } = await confinedCheckpoint();
  await world.table.update(checkpointKey(snapshot_id), 'REMOVE #confinement', {});
  await world.call('DELETE', `/v1/sandboxes/${source.id}`);
  expect(await world.create({ snapshot_id })).toMatchObject(CONFINED);

  await world.table.delete(sandboxKey(source.id));
  expect(await world.create({ snapshot_id })).toMatchObject({ egress: ['none'] });
});
