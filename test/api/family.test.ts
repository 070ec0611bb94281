import { CreateosSandboxClient } from '@nodeops-createos/sandbox';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Transport } from '../../sdk/transport.ts';
import { Bucket } from '../../shared/aws/bucket.ts';
import { askKeeper, startKeeper } from '../support/keeper.ts';
import { collect, eventually, frames, handle, startStack } from '../support/stack.ts';

const HOST_MIB = 1536;
let stack;
beforeAll(async () => {
  stack = await startStack({ hosts: 2, flags: ['--host-memory-mib', `${HOST_MIB}`] });
});
afterEach(() => stack.destroyAll());
afterAll(() => stack?.remove());

const adopt = ({ id }) => handle(stack.api, id);
const freeMib = async () => (await stack.api.call('GET', '/v1/hosts')).data.map(({ free_mib }) => free_mib);
const total = async () => (await stack.api.call('GET', '/v1/sandboxes')).pagination.total;

const SUMMER = `
import os, socket
secret, total = os.urandom(8).hex(), 0
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        total += int(client.recv(99))
        client.sendall(f"{os.getpid()} {secret} {total}".encode())`;
const add = (sandbox, amount) =>
  sandbox.sh(`until exec 3<>/dev/tcp/127.0.0.1/7000; do sleep 0.2; done 2>/dev/null; echo ${amount} >&3; cat <&3`);

test('eight live forks continue one Python process and then diverge, while the source streams on', async () => {
  const source = await stack.create({ envs: { KEPT: 'yes' }, labels: { job: 'a' } });
  await source.call('POST', '/processes', { cmd: 'python3', args: ['-c', SUMMER] });
  const [pid, secret] = (await add(source, 100)).split(' ');
  await source.write('/root/hook', '#!/bin/sh\nhostname >>/root/hooked\n');
  await source.sh('install -m 755 /root/hook /etc/torpor/fork.d/10-note; echo shared >/root/file');
  const script = 'echo before; until [ -e /run/end ]; do sleep 1; done; echo after';
  const stream = frames(await source.send('POST', '/exec', { cmd: 'bash', args: ['-c', script], stream: true }));

  const views = await source.call('POST', '/forks', { count: 8, labels: { try: 'x' } });
  const children = views.map(adopt);
  const running = await Promise.all(children.map((child) => child.reach('running')));
  expect(new Set(running.map(({ host_id }) => host_id)).size).toBe(2);
  for (const view of running) expect(view).toMatchObject({ forked_from: source.id, labels: { job: 'a', try: 'x' } });

  const identities = [];
  for (const [index, child] of [...children, source].entries()) {
    expect(await add(child, index)).toBe(`${pid} ${secret} ${100 + index}`);
    const facts = `head -c 16 /dev/urandom | base64; cat /etc/machine-id; hostname; echo ${index} >>/root/file; sync`;
    identities.push(...(await child.sh(facts)).split('\n'));
  }
  expect(new Set(identities).size).toBe(27);
  for (const [index, child] of children.entries()) {
    const facts = 'until [ -s /root/hooked ]; do sleep 0.1; done; dd if=/root/file iflag=direct status=none';
    const output = await child.sh(`${facts}; cat /root/hooked /run/torpor/forked-from; echo $KEPT`);
    expect(output.split('\n')).toEqual(['shared', `${index}`, views[index].name, source.id, 'yes']);
  }

  expect(await source.sh('touch /run/end; cat /root/file; ls /root/hooked /run/torpor/forked-from; true')).toBe(
    'shared\n8',
  );
  const output = await collect(stream);
  expect(output.map(({ stdout = '' }) => stdout).join('')).toBe('before\nafter\n');
  expect(output.at(-1)).toEqual({ exit_code: 0 });
});

test('100 paused forks upload nothing, and a batch that cannot fit leaves nothing', async () => {
  const source = await stack.create();
  const keeper = await startKeeper(source);
  await source.pause();
  const bucket = new Bucket(stack.address('s3'), stack.name);
  const objects = await collect(bucket.list(''));

  const views = await source.call('POST', '/forks', { count: 100, start_paused: true });
  expect(views.map(({ status }) => status)).toEqual(Array(100).fill('paused'));
  for (const field of ['id', 'name', 'ip']) expect(new Set(views.map((view) => view[field])).size).toBe(100);
  expect(await collect(bucket.list(''))).toEqual(objects);
  expect((await source.view()).status).toBe('paused');

  const before = await total();
  await expect(source.call('POST', '/forks', { count: 13 })).rejects.toMatchObject({
    status: 503,
    code: 'no_capacity',
  });
  await expect(source.call('POST', '/forks', { count: 101 })).rejects.toThrow('count must be at most 100');
  await expect(source.call('POST', '/fork', { name: views[0].name })).rejects.toMatchObject({ status: 409 });
  expect(await total()).toBe(before);
  expect(await freeMib()).toEqual([HOST_MIB, HOST_MIB]);

  const viaSdk = await new CreateosSandboxClient({ baseUrl: stack.url, apiKey: stack.apiKey }).getSandbox(source.id);
  const child = await viaSdk.fork({ envs: { ONLY: 'mine' } });
  await child.waitUntilRunning();
  expect((await child.sh('echo $ONLY')).result.stdout).toBe('mine\n');
  await source.destroy();
  expect(await askKeeper(adopt(views[99]))).toEqual(keeper);
  await expect(source.call('POST', '/fork', {})).rejects.toMatchObject({ status: 409, code: 'wrong_state' });
});

test('a rollback goes back in place, running or paused, and can be undone', async () => {
  const sandbox = await stack.create();
  const keeper = await startKeeper(sandbox);
  const mark = async (word) => {
    await askKeeper(sandbox, word);
    await sandbox.sh(`printf ${word} >>/root/file`);
  };
  const state = async () => [await askKeeper(sandbox), await sandbox.sh('dd if=/root/file iflag=direct status=none')];
  const at = (remembered) => [{ ...keeper, remembered }, remembered];
  const rollBack = async (snapshot_id) => {
    const view = await sandbox.call('POST', '/rollback', { snapshot_id });
    await sandbox.reach('running');
    return view.undo_snapshot_id;
  };

  await mark('a');
  const first = await sandbox.call('POST', '/snapshots', { name: 'first' });
  await mark('b');
  const undo = await rollBack(first.id);
  expect(await state()).toEqual(at('a'));
  expect((await sandbox.view()).rolled_back_at).toBeDefined();

  await mark('c');
  await sandbox.pause();
  const undoOfUndo = await rollBack(undo);
  expect(await state()).toEqual(at('ab'));
  await rollBack(undoOfUndo);
  expect(await state()).toEqual(at('ac'));

  const listed = (await stack.api.call('GET', `/v1/snapshots?sandbox_id=${sandbox.id}`)).data;
  expect(listed.map(({ name, status }) => `${name} ${status}`)).toEqual([
    ...Array(3).fill('before-rollback ready'),
    'first ready',
  ]);
  const stranger = await stack.create();
  await expect(stranger.call('POST', '/rollback', { snapshot_id: first.id })).rejects.toMatchObject({ status: 409 });
});

test('checkpoints outlive their sandbox, start new ones, and belong to one account', async () => {
  const sandbox = await stack.create({ envs: { KEPT: 'yes' } });
  const keeper = await startKeeper(sandbox);
  await sandbox.sh('echo saved >/root/file');
  const [full, disk] = await Promise.all(
    [{}, { type: 'disk' }].map((body) => sandbox.call('POST', '/snapshots', body)),
  );
  for (const { id } of [full, disk]) {
    await eventually(async () => (await stack.api.call('GET', `/v1/snapshots/${id}`)).status === 'ready');
  }
  await sandbox.destroy();

  const warm = await stack.create({ snapshot_id: full.id, shape: undefined });
  expect(await askKeeper(warm)).toEqual(keeper);
  expect(await warm.view()).toMatchObject({ snapshot_id: full.id, envs: ['KEPT'] });
  await expect(stack.create({ snapshot_id: full.id, shape: 's-1vcpu-1gb' })).rejects.toThrow(
    'shape must be s-1vcpu-256mb',
  );
  await expect(stack.create({ snapshot_id: full.id, rootfs: 'devbox:1' })).rejects.toMatchObject({ status: 400 });
  const cold = await stack.create({ snapshot_id: disk.id, shape: 's-1vcpu-1gb' });
  expect(await cold.sh('cat /root/file; ls /run/keeper.in; free -m | awk "/Mem/ { print (\\$2 > 900) }"')).toBe(
    'saved\n1',
  );

  const { api_key } = await stack.api.call('POST', '/v1/accounts', { name: 'other' });
  const other = new Transport({ url: stack.url, apiKey: api_key });
  for (const [method, path, body] of [
    ['GET', `/v1/snapshots/${full.id}`],
    ['DELETE', `/v1/snapshots/${full.id}`],
    ['POST', '/v1/sandboxes', { snapshot_id: full.id }],
  ]) {
    await expect(other.call(method, path, body)).rejects.toMatchObject({ status: 404 });
  }
  await stack.api.call('DELETE', `/v1/snapshots/${full.id}`);
  await expect(stack.create({ snapshot_id: full.id })).rejects.toMatchObject({ status: 404 });
  await warm.pause();
  expect(await askKeeper(warm)).toEqual(keeper);
});
