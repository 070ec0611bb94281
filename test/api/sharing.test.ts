// One sandbox between several clients, and its own processes.
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Torpor } from '../../sdk/index.ts';
import { eventually, handle, SHAPE, startStack } from '../support/stack.ts';
import { vmmsOf, whileStopped } from '../support/vmms.ts';

let stack;
let torpor;
beforeAll(async () => {
  stack = await startStack();
  torpor = new Torpor({ url: stack.url, apiKey: stack.apiKey });
});
afterEach(() => stack.destroyAll());
afterAll(() => stack?.remove());

const leave = async (id) => (await torpor.sandboxes.get(id))[Symbol.asyncDispose]();
const pauses = async (sandbox) =>
  (await sandbox.call('GET', '/events?limit=500')).data.filter(({ to }) => to === 'pausing').length;

test("leaving waits for another client's command and upload, and the pause follows them", async () => {
  const sandbox = await stack.create();
  const command = sandbox.exec('touch /run/began; until [ -e /run/end ]; do sleep 0.1; done; echo whole');
  await sandbox.sh('until [ -e /run/began ]; do sleep 0.1; done');
  await leave(sandbox.id);
  expect(await sandbox.view()).toMatchObject({ status: 'running', pause_when_idle: true });

  async function* body() {
    yield Buffer.alloc(2 ** 21);
    await sandbox.sh('until ls -l /proc/*/fd/ | grep -q /slow/; do sleep 0.1; done; touch /run/end');
    expect((await command).result).toMatchObject({ stdout: 'whole\n', exit_code: 0 });
    await leave(sandbox.id);
    expect(await pauses(sandbox)).toBe(0);
    yield Buffer.alloc(1);
  }
  expect((await sandbox.call('PUT', '/files?path=/slow/file', ReadableStream.from(body()))).bytes).toBe(2 ** 21 + 1);
  expect((await sandbox.reach('paused')).pause_when_idle).toBeUndefined();
});

test("leaving waits for another client's attached terminal, and not for its own", async () => {
  const mine = await torpor.sandboxes.create({ shape: SHAPE, name: 'shared' });
  const sandbox = handle(stack.api, mine.id);
  const attach = async (client) => {
    const detach = new AbortController();
    const terminal = await client.terminal({ command: 'echo up; read' });
    await terminal.output({ signal: detach.signal })[Symbol.asyncIterator]().next();
    return () => detach.abort();
  };
  const detachMine = await attach(mine);
  await leave(mine.id);
  expect(await sandbox.view()).toMatchObject({ status: 'running', pause_when_idle: true });
  expect((await torpor.sandboxes.getOrCreate('shared')).info.pause_when_idle).toBeUndefined();
  await mine[Symbol.asyncDispose]();
  expect([mine.status, await pauses(sandbox)]).toEqual(['paused', 1]);
  detachMine();
});

test('a pause that a command overtakes answers with the outcome, and says why it runs', async () => {
  const sandbox = await stack.create();
  const answer = await whileStopped(stack.pidOf('embedded-service.js s3'), async () => {
    const pausing = sandbox.send('POST', '/pause');
    await sandbox.reach('pausing');
    expect(await sandbox.sh('echo up')).toBe('up');
    return pausing;
  });
  expect([answer.status, (await answer.json()).data]).toMatchObject([
    200,
    { status: 'running', reason: expect.stringContaining('Another call woke it') },
  ]);
});

test('a resize that outlasts its call returns only once the disk has grown', async () => {
  const sandbox = await stack.create();
  const answered = [];
  const watching = new Torpor({
    url: stack.url,
    apiKey: stack.apiKey,
    async fetch(url, init) {
      const response = await fetch(url, init);
      answered.push(response.status);
      return response;
    },
  });
  const client = await watching.sandboxes.get(sandbox.id);
  let returned = false;
  const { resized } = await whileStopped(vmmsOf(stack)[0], async () => {
    const resized = client.resize({ disk_mib: 20480 }).then(() => {
      returned = true;
    });
    await eventually(() => returned || (answered.includes(202) && answered.length > answered.indexOf(202) + 2));
    expect(returned).toBe(false);
    return { resized };
  });
  await resized;
  expect(client.info.disk_resize).toBeUndefined();
  expect(Number(await sandbox.sh('df -m --output=size / | tail -1'))).toBeGreaterThan(19_000);
});

test('a process that asks for its sandbox to be destroyed only pauses it, unless the create allowed that', async () => {
  const ask = (sandbox, script) =>
    sandbox.call('POST', '/processes', { cmd: 'bash', args: ['-c', script], user: 'nobody' });
  const sandbox = await stack.create();
  for (const script of ['echo retire >/run/self', 'curl -s -X POST 127.0.0.1:1029/self/delete']) {
    await ask(sandbox, script);
    await eventually(async () => (await sandbox.view()).status !== 'running');
    const { status, reason } = await eventually(async () => {
      const view = await sandbox.view();
      return ['paused', 'destroyed'].includes(view.status) && view;
    });
    expect([status, reason]).toEqual(['paused', expect.stringContaining('without self_destroy')]);
    expect((await sandbox.resume()).reason).toBeUndefined();
  }

  const allowed = await stack.create({ self_destroy: true });
  const fork = await allowed.call('POST', '/fork', { start_paused: true });
  const confined = await allowed.call('POST', '/fork', { start_paused: true, self_destroy: false });
  expect([fork.self_destroy, confined.self_destroy]).toEqual([true, false]);
  await ask(allowed, 'echo retire >/run/self');
  await allowed.reach('destroyed');
});
