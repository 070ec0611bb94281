// What CreateOS's CLI, its Python SDK and its integrations send and expect.

import { expect, test } from 'vitest';
import { changeSandbox, getSandbox } from '../../shared/store/sandboxes.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { useApiWorlds } from '../services/world.ts';
import { eventually, SHAPE } from '../support/stack.ts';
import { storedEdit } from '../support/stored-edit.ts';

const newWorld = useApiWorlds();
const CLI = { 'User-Agent': 'go-resty/2.16.5 (https://github.com/go-resty/resty)' };
const create = (world, fields, headers?) => world.send('POST', '/v1/sandboxes', { shape: SHAPE, ...fields }, headers);
const notText = ({ data }) => Object.keys(data).filter((name) => typeof data[name] !== 'string');

test('an empty shape beside snapshot_id means the shape of the snapshot', async () => {
  const world = await newWorld();
  const { id: snapshot_id } = await world.order(await world.create(), 'snapshots');
  expect(await world.create({ shape: '', rootfs: '', snapshot_id })).toMatchObject({ shape: SHAPE, snapshot_id });
  expect((await create(world, { shape: '' })).data.message).toContain('shape is required');
});

test('timeout_minutes is the lifetime limit, and sigterm_before_expiry needs one', async () => {
  const world = await newWorld();
  const made = await world.create({ timeout_minutes: 2, sigterm_before_expiry: true });
  const limited = { destroy_after_seconds: 120, sigterm_before_expiry: true };
  expect(made).toMatchObject(limited);
  expect(Date.parse(made.expires_at) - Date.parse(made.created_at)).toBe(2 * MINUTE_MS);
  expect(await world.order(made, 'fork')).toMatchObject(limited);

  expect((await create(world, { sigterm_before_expiry: true })).data.message).toContain('needs a lifetime limit');
  expect((await create(world, { timeout_minutes: 2, destroy_after_seconds: 5 })).data.message).toContain('together');
});

test("the CLI can read every error's data as a map of strings", async () => {
  const world = await newWorld();
  expect(notText(await create(world, { shape: 'huge' }))).toEqual([]);
  expect(notText(await create(world, { rootfs: 'alpine:3.20' }))).toEqual([]);

  await world.create();
  await world.call('PATCH', '/v1/accounts/acct-operator/quotas', { concurrent_sandboxes: 1 });
  const refused = await create(world, {}, CLI);
  expect([refused.status, notText(refused), refused.data.limit]).toEqual([429, [], '1']);
  expect(refused.headers.get('retry-after')).not.toBeNull();
  expect((await create(world, {})).data).toMatchObject({ limit: 1, message: refused.data.message });
});

test("a template's base that is not what FROM names is refused by name", async () => {
  const world = await newWorld();
  const template = (name, base) => world.send('POST', '/v1/templates', { name, base, dockerfile: 'FROM devbox:1' });
  expect(await template('a', 'alpine:3.20')).toMatchObject({ status: 400, data: { base: expect.any(String) } });
  for (const [index, base] of ['', 'devbox:1', 'nodeops/sandbox:debian'].entries()) {
    expect((await template(`t${index}`, base)).data.base).toBe('devbox:1');
  }
});

test('a slow create is a 200, and one that fails leaves nothing that could start later', async () => {
  const world = await newWorld({ answering: false });
  const slow = create(world, { name: 'slow' });
  const failing = create(world, { name: 'lost' });
  const { id } = await eventually(async () => {
    const { status, data } = await world.send('GET', '/v1/sandboxes/by-name/lost');
    return status === 200 && data;
  });
  const hostLost = { status: 'error', interrupted: 'creating', reason: 'Its host stopped answering.' };
  await changeSandbox(world.table, await getSandbox(world.table, id), (item) => storedEdit(item, hostLost));

  expect((await failing).status).toBe(500);
  expect((await getSandbox(world.table, id)).status).toBe('destroying');
  expect(await slow).toMatchObject({ status: 200, data: { status: 'creating' } });
});
