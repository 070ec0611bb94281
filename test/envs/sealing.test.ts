import { expect, test } from 'vitest';
import { useApiWorlds } from '../services/world.ts';
import { leaks, SECRET } from './support.ts';

const newWorld = useApiWorlds();

test('no value of a sandbox, a copy of it, a trigger or a template is in the table', async () => {
  const world = await newWorld();
  const body = { shape: 's-1vcpu-256mb', envs: { TOKEN: SECRET, EMPTY: '' } };
  const { data: source } = await world.send('POST', '/v1/sandboxes', body, { 'Idempotency-Key': 'k' });
  const { id: snapshot_id } = await world.order(source, 'snapshots');
  const inheriting = [source, await world.order(source, 'fork'), await world.create({ snapshot_id })];
  const own = { envs: { OTHER: SECRET } };
  const replacing = [await world.order(source, 'fork', own), await world.create({ snapshot_id, ...own })];
  expect(inheriting.map(({ envs }) => envs)).toEqual(Array(3).fill(['TOKEN', 'EMPTY']));
  expect(replacing.map(({ envs }) => envs)).toEqual(Array(2).fill(['OTHER']));

  const command = { cmd: 'run', env: { TOKEN: SECRET } };
  const trigger = await world.call('POST', '/v1/triggers', { name: 'made', sandbox_id: source.id, command });
  await world.call('POST', '/v1/triggers', { name: 'patched', sandbox_id: source.id, command: { cmd: 'run' } });
  await world.call('PATCH', '/v1/triggers/patched', { command });
  expect(trigger.command.env).toEqual(['TOKEN']);

  const dockerfile = 'FROM devbox:1\nARG TOKEN\nENV TOKEN=$TOKEN';
  await world.call('POST', '/v1/templates', { name: 'app', dockerfile, build_args: { TOKEN: SECRET } });

  expect(await leaks(world)).toEqual([]);
});
