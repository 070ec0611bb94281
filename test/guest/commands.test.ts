// Commands and files as users reach them, in a sandbox whose template sets a user, a folder and a PATH.
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { Torpor } from '../../sdk/index.ts';
import { MIB } from '../../shared/units.ts';
import { launch, TORPOR } from '../cli/support.ts';
import { collect, eventually, frames, handle, SHAPE, startStack } from '../support/stack.ts';
import { commandCases, DOCKERFILE, localProject } from './command-cases.ts';

const context = {};
let stack;
let sandbox;
let stalled;

const keyed = (target, key, method, suffix, body, signal) =>
  fetch(`${stack.url}${target.path}${suffix}`, {
    method,
    headers: { 'X-Api-Key': stack.apiKey, 'Content-Type': 'application/json', 'Idempotency-Key': key },
    body: typeof body === 'string' ? body : JSON.stringify(body),
    signal,
  });
const dataOf = async (answer) => (await (await answer).json()).data;
const bash = (script, fields) => ({ cmd: 'bash', args: ['-c', script], ...fields });
const runs = (target, line) => target.exec(`pgrep -fx '${line}'`).then(({ result }) => result.exit_code === 0);
const torpor = (...args) =>
  launch([TORPOR, ...args], { env: { PATH: process.env.PATH, TORPOR_URL: stack.url, TORPOR_API_KEY: stack.apiKey } })
    .done;

/** Sends the start of a file, and then nothing. */
function stall(target, path) {
  const body = new ReadableStream({ start: (controller) => controller.enqueue(Buffer.alloc(3 * MIB)) });
  return target.send('PUT', `/files?path=${path}`, body).catch((error) => error);
}

beforeAll(async () => {
  stack = await startStack({ hosts: 2 });
  // The limits on a silent upload and on a command without a client run out while the other tests go on.
  const idler = await stack.create({ host_id: 'host-2', auto_pause_after_seconds: 5 });
  stalled = { idler, answer: stall(idler, '/stalled/file') };
  await (await keyed(idler, 'deserted', 'POST', '/exec', bash('sleep 905', { stream: true }))).body.cancel();

  const { templates, sandboxes } = new Torpor(stack);
  await templates.build({ name: 'app', dockerfile: DOCKERFILE, shape: SHAPE });
  sandbox = await stack.create({ rootfs: 'app', name: 'box', host_id: 'host-1' });
  context.box = await sandboxes.get(sandbox.id);
});
afterAll(() => stack?.remove());

describe('commands and files', () => commandCases(context));

test('a process that is killed for memory is named when its shell lives on, also by the CLI', async () => {
  const { code, stderr } = await torpor('exec', 'box', 'dd if=/dev/zero of=/dev/null bs=150M count=1; exit $?');
  expect([code, stderr]).toEqual([137, expect.stringContaining('killed for lack of memory. The sandbox has 256 MiB.')]);
});

test('the audit trail names a managed process that was killed for memory', async () => {
  const { id } = await context.box.processes.start(['dd', 'if=/dev/zero', 'of=/dev/null', 'bs=150M', 'count=1']);
  const isNamed = ({ process_id, outcome }) => process_id === id && outcome === 'killed for lack of memory';
  await eventually(async () => (await context.box.events().all()).some(isNamed));
});

test("torpor cp starts at the template's folder, and gives the files to its user", async () => {
  const project = localProject();
  expect(await torpor('cp', project, 'box:copied')).toMatchObject({ code: 0 });
  expect(await sandbox.sh('echo >>copied/src/new; stat -c %u copied/src/main.c')).toBe('1500');
  expect(await torpor('cp', '--user', 'root', `${project}/src/main.c`, 'box:~')).toMatchObject({ code: 0 });
  expect(await sandbox.sh('stat -c %u /root/main.c', { user: 'root' })).toBe('0');
  expect((await torpor('cp', 'box:copied/src/main.c', '-')).stdout).toBe('int main;');
});

describe('Idempotency-Key', () => {
  test('a repeated exec, process start or upload happens once, and another body is refused', async () => {
    const twice = async (...call) => [await dataOf(keyed(sandbox, ...call)), await dataOf(keyed(sandbox, ...call))];
    const [ran, again] = await twice('exec', 'POST', '/exec', bash('echo exec >>/tmp/once; echo $RANDOM$RANDOM'));
    expect(again).toEqual(ran);
    const [started, found] = await twice('start', 'POST', '/processes', bash('echo start >>/tmp/once'));
    expect(found.process_id).toBe(started.process_id);
    await sandbox.call('GET', `/processes/${started.process_id}/wait`);
    expect(await sandbox.sh('cat /tmp/once')).toBe('exec\nstart');

    const put = (text) => dataOf(keyed(sandbox, 'put', 'PUT', '/files?path=/tmp/put', text));
    await put('first');
    await sandbox.sh('echo edited >/tmp/put');
    expect(await put('first')).toEqual({ path: '/tmp/put', bytes: 5 });
    expect(await put('other')).toMatchObject({ code: 'idempotency_mismatch' });
    expect(await sandbox.sh('cat /tmp/put')).toBe('edited');
  });

  test('a command that could not start is judged afresh', async () => {
    const run = () => dataOf(keyed(sandbox, 'later', 'POST', '/exec', { cmd: 'pwd', cwd: '/tmp/later' }));
    expect((await run()).result.error).toContain('/tmp/later');
    await sandbox.sh('mkdir /tmp/later');
    expect((await run()).result.stdout).toBe('/tmp/later\n');
  });

  test('the SDK runs a command once through lost answers and broken streams, and kills one that it gives up', async () => {
    // Cuts the first connection that carries each of these back to the client.
    const cuts = ['x-process-id', 'stdout_base64'];
    const relay = createServer((client) => {
      const server = connect(new URL(stack.url).port, '127.0.0.1');
      for (const socket of [client, server])
        socket.on('error', () => {}).on('close', () => [client, server].map((end) => end.destroy()));
      client.pipe(server);
      server.on('data', (data) =>
        cuts[0] && data.includes(cuts[0]) && cuts.shift() ? client.destroy() : client.write(data),
      );
    });
    await once(relay.listen(0, '127.0.0.1'), 'listening');
    onTestFinished(() => void relay.close());
    const box = await new Torpor({
      apiKey: stack.apiKey,
      url: `http://127.0.0.1:${relay.address().port}`,
    }).sandboxes.get(sandbox.id);
    const { stdout } = await box.exec('echo ran >>/tmp/relayed; sleep 4; cat /tmp/relayed', { check: true });
    expect([stdout, cuts]).toEqual(['ran\n', []]);

    for await (const _ of context.box.stream('echo; sleep 904; true')) break;
    expect(await runs(sandbox, 'sleep 904')).toBe(false);
  });

  test('a repeat finds its command after the client left and the sandbox moved, and a fork has keys of its own', async () => {
    const body = bash('echo ran >>/tmp/moved; echo before; until [ -e /tmp/on ]; do sleep 0.5; done; cat /tmp/moved');
    const leave = new AbortController();
    const first = keyed(sandbox, 'move', 'POST', '/exec', body, leave.signal);
    await eventually(() => context.box.files.exists('/tmp/moved'));
    leave.abort();
    await expect(first).rejects.toThrow('abort');
    await (await keyed(sandbox, 'deserted', 'POST', '/exec', bash('sleep 906', { stream: true }))).body.cancel();
    await sandbox.pause();
    await sandbox.resume({ host_id: 'host-2' });
    await sandbox.write('/tmp/on', '');
    const repeat = await keyed(sandbox, 'move', 'POST', '/exec', body);
    expect(repeat.headers.get('idempotent-replayed')).toBe('true');
    expect((await dataOf(repeat)).result).toEqual({ stdout: 'before\nran\n', stderr: '', exit_code: 0 });

    const fork = handle(stack.api, (await sandbox.call('POST', '/fork', {})).id);
    await fork.reach('running');
    expect((await dataOf(keyed(fork, 'move', 'POST', '/exec', body))).result.stdout).toBe('before\nran\nran\n');
    await fork.destroy();

    // Nobody came back for this one, and the move did not save it.
    await eventually(async () => !(await runs(sandbox, 'sleep 906')));
  });
});

test('an upload that stalls is cut, a command that nobody comes back for is killed, and the sandbox goes to sleep', async () => {
  const { idler, answer } = stalled;
  await idler.reach('paused');
  expect((await answer).status).toBe(408);
  expect(await idler.sh('ls -A /stalled')).toBe('');
  expect(await runs(idler, 'sleep 905')).toBe(false);
  await idler.destroy();
});

test('an acknowledged upload survives the death of the storage server, and an unfinished one leaves nothing', async () => {
  const streamed = () =>
    keyed(sandbox, 'lost', 'POST', '/exec', bash('echo ran >>/home/app/lost; sync', { stream: true }));
  await collect(frames(await streamed()));
  await sandbox.write('/kept/file', 'old');
  void stall(sandbox, '/kept/unfinished');
  await eventually(async () => (await sandbox.sh('ls -A /kept')).includes('.torpor-upload-'));
  await sandbox.write('/kept/file', 'new');
  process.kill(stack.pidOf('storage-server', (await sandbox.view()).host_id), 'SIGKILL');
  await sandbox.reach('error');
  await sandbox.resume({ cold: true });
  expect(await sandbox.sh('ls -A /kept; cat /kept/file')).toBe('file\nnew');

  // The guest has forgotten the command, and the key's record has not.
  expect(await dataOf(streamed())).toMatchObject({
    code: 'conflict',
    message: expect.stringContaining('may or may not'),
  });
  expect(await sandbox.sh('cat /home/app/lost')).toBe('ran');
});
