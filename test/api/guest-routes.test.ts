import { createCipheriv, createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { GIB, KIB, MIB } from '../../shared/units.ts';
import { collect, eventually, frames, startStack } from '../support/stack.ts';

let stack;
let sandbox;
beforeAll(async () => {
  stack = await startStack();
  sandbox = await stack.create({ envs: { KEPT: 'sandbox', SHADOWED: 'sandbox' } });
});
afterAll(() => stack?.remove());

const streamed = async (body) =>
  (await collect(frames(await sandbox.send('POST', '/exec?stream=true', body)))).filter(({ hb }) => !hb);
const isGone = (pattern) =>
  eventually(async () => (await sandbox.exec(`pgrep -fx '${pattern}'`)).result.exit_code === 1);

describe('exec', () => {
  test('takes cwd, env, user and stdin, and keeps arguments as text', async () => {
    const script = 'echo "$PWD $KEPT $SHADOWED $NEW $(id -un) $1"; cat; echo oops >&2; exit 7';
    const body = { cwd: '/etc', env: { SHADOWED: 'call', NEW: 'a b' }, user: 'nobody', stdin: 'héllo' };
    const { result } = await sandbox.call('POST', '/exec', {
      cmd: 'sh',
      args: ['-c', script, 'sh', '$(id) *'],
      ...body,
    });
    expect(result).toEqual({ stdout: '/etc sandbox call a b nobody $(id) *\nhéllo', stderr: 'oops\n', exit_code: 7 });
  });

  test('reports a command that cannot start, dies by a signal or runs out of time', async () => {
    const missing = { cmd: 'no-such-program' };
    expect((await sandbox.call('POST', '/exec', missing)).result).toMatchObject({
      exit_code: -1,
      error: expect.stringContaining('no-such'),
    });
    expect(await streamed(missing)).toEqual([{ error: expect.stringContaining('no-such-program') }]);
    expect((await sandbox.exec('true', { cwd: '/missing' })).result.error).toContain('/missing');
    expect((await sandbox.exec('kill -9 $$')).result).toMatchObject({ exit_code: -1, signal: 'SIGKILL' });
    const { result } = await sandbox.exec('setsid sleep 901 & sleep 901', { timeout_ms: 1000 });
    expect(result).toMatchObject({ exit_code: -1, timed_out: true });
    await isGone('sleep 901');
  });

  test('cuts buffered output between characters and says so, and streams all of it', async () => {
    const script = 'yes €€€€€€€ | tr -d "\\n" | head -c 3000000';
    const { result } = await sandbox.exec(script);
    expect(result).toMatchObject({ stdout_truncated: true, exit_code: 0 });
    expect(result.stdout.replaceAll('€', '')).toBe('\n[output truncated: 1048576 of 3000000 bytes shown]\n');
    expect(result.stderr_truncated).toBeUndefined();

    const output = await streamed({
      cmd: 'bash',
      args: ['-c', `printf '\\xe2'; sleep 1; printf '\\x82\\xac'; ${script}`],
    });
    expect(output.pop()).toEqual({ exit_code: 0 });
    expect(output.map(({ stdout }) => stdout).join('') === '€'.repeat(1_000_001)).toBe(true);
  });

  test.each([true, false])('kills the whole tree when the client leaves (stream: %s)', async (stream) => {
    const leave = new AbortController();
    const body = { cmd: 'bash', args: ['-c', 'setsid sleep 902 & sleep 902'], stream };
    const answer = sandbox.send('POST', '/exec', body, leave.signal).then((response) => response.text());
    await eventually(async () => (await sandbox.exec('pgrep -cfx "sleep 902"')).result.stdout === '2\n');
    leave.abort();
    await expect(answer).rejects.toThrow('abort');
    await isGone('sleep 902');
  });
});

describe('managed processes', () => {
  const textOf = (all) => all.map(({ data_base64 = '' }) => atob(data_base64)).join('');
  const output = async (id, after = 0) =>
    collect(frames(await sandbox.send('GET', `/processes/${id}/connect?after=${after}`)));
  const type = (id, text) => sandbox.call('POST', `/processes/${id}/input`, { data_base64: btoa(text) });

  test('take input across a pause, and replay from an offset', async () => {
    const { process_id: id } = await sandbox.call('POST', '/processes', { cmd: 'cat' });
    await type(id, 'one\n');
    const seen = await eventually(async () => (await sandbox.call('GET', `/processes/${id}`)).output.newest_seq);
    await expect(sandbox.call('GET', `/processes/${id}/wait?timeout_ms=10`)).rejects.toMatchObject({ status: 408 });
    await sandbox.pause();
    expect((await sandbox.call('GET', '/processes')).processes.at(-1)).toMatchObject({
      process_id: id,
      state: 'running',
    });
    await type(id, 'two\n');
    await sandbox.call('POST', `/processes/${id}/stdin/close`);
    expect(await sandbox.call('GET', `/processes/${id}/wait`)).toMatchObject({ state: 'exited', exit_code: 0 });
    expect(textOf(await output(id))).toBe('one\ntwo\n');
    expect(textOf(await output(id, seen))).toBe('two\n');
    await expect(type(id, 'late')).rejects.toMatchObject({ status: 409 });
  });

  test('a terminal survives a pause and resizes', async () => {
    const { process_id: id } = await sandbox.call('POST', '/processes', { pty: { rows: 10, cols: 40 } });
    await type(id, 'kept=$((6*7))\n');
    await sandbox.pause();
    await sandbox.call('POST', `/processes/${id}/resize`, { rows: 50, cols: 132 });
    await type(id, 'echo "got $kept $(stty size)"; exit 5\n');
    const all = await output(id);
    expect(textOf(all)).toContain('got 42 50 132');
    expect(all.at(-1)).toEqual({ type: 'exit', exit_code: 5 });
  });

  test('can be signalled or ended, and say when output is gone', async () => {
    const start = async (cmd, ...args) => (await sandbox.call('POST', '/processes', { cmd, args })).process_id;
    const sleeper = await start('sleep', '903');
    await sandbox.call('POST', `/processes/${sleeper}/signal`, { signal: 'SIGINT' });
    expect((await output(sleeper)).at(-1)).toEqual({ type: 'exit', signal: 'SIGINT' });
    expect(await sandbox.call('DELETE', `/processes/${await start('sleep', '903')}?grace_ms=0`)).toMatchObject({
      tree_exited: true,
    });

    const chatty = await start('head', '-c', '3000000', '/dev/zero');
    await sandbox.call('GET', `/processes/${chatty}/wait`);
    const evicted = { status: 410, details: { oldest_available_seq: expect.any(Number) } };
    await expect(sandbox.call('GET', `/processes/${chatty}/connect`)).rejects.toMatchObject(evicted);
  });
});

describe('files', () => {
  const query = (path) => `?${new URLSearchParams({ path })}`;

  test('are written, described, listed, moved and deleted', async () => {
    const path = '/project/a b/ü#?+%.txt';
    expect(await sandbox.call('PUT', `/files${query(path)}&mode=0750`, Buffer.from('hi'))).toEqual({ path, bytes: 2 });
    await sandbox.write('/project/a b/empty', '');
    expect(await sandbox.call('GET', `/files/stat${query(path)}`)).toMatchObject({
      type: 'file',
      size: 2,
      mode: '0750',
    });
    const download = await sandbox.send('GET', `/files${query(path)}`);
    expect([download.headers.get('x-file-mode'), await download.text()]).toEqual(['0750', 'hi']);
    expect(await sandbox.read('/project/a b/empty')).toHaveLength(0);
    expect((await sandbox.read('/proc/version')).toString()).toContain('Linux');
    expect(await sandbox.call('GET', `/files/list${query('/project/a b')}&offset=1`)).toMatchObject({
      data: [{ path }],
      pagination: { total: 2, count: 1 },
    });

    const move = { from: path, to: '/project/a b/empty' };
    await expect(sandbox.call('POST', '/files/move', move)).rejects.toMatchObject({ status: 409 });
    await sandbox.call('POST', '/files/move', { ...move, overwrite: true });
    expect((await sandbox.read(move.to)).toString()).toBe('hi');
    await expect(sandbox.call('DELETE', '/files?path=/project')).rejects.toMatchObject({ status: 409 });
    await sandbox.call('DELETE', '/files?path=/project&recursive=true');
    await expect(sandbox.call('GET', '/files/stat?path=/project')).rejects.toMatchObject({ status: 404 });
  });

  test('an upload that breaks off leaves the old file and nothing else', async () => {
    await sandbox.write('/atomic/file', 'old');
    const leave = new AbortController();
    const body = new ReadableStream({ start: (controller) => controller.enqueue(Buffer.alloc(3 * MIB)) });
    const upload = sandbox.send('PUT', '/files?path=/atomic/file', body, leave.signal);
    await eventually(async () => (await sandbox.exec('ls -l /proc/*/fd/ | grep /atomic/')).result.stdout);
    expect((await sandbox.read('/atomic/file')).toString()).toBe('old');
    leave.abort();
    await expect(upload).rejects.toThrow('abort');
    await eventually(async () => (await sandbox.sh('ls -A /atomic')) === 'file');
    expect((await sandbox.read('/atomic/file')).toString()).toBe('old');
  });

  test('1 GiB goes in and out with the same hash, and no Node process on the host passes 300 MiB', async () => {
    const noise = createCipheriv('aes-128-ctr', Buffer.alloc(16), Buffer.alloc(16));
    const [sent, received] = [createHash('sha256'), createHash('sha256')];
    async function* content() {
      for (let bytes = 0; bytes < GIB; bytes += MIB) {
        const chunk = noise.update(Buffer.alloc(MIB));
        sent.update(chunk);
        yield chunk;
      }
    }
    expect((await sandbox.call('PUT', '/files?path=/big', ReadableStream.from(content()))).bytes).toBe(GIB);
    for await (const chunk of (await sandbox.send('GET', '/files?path=/big')).body) received.update(chunk);
    expect(received.digest('hex')).toBe(sent.digest('hex'));

    const peaks = stack
      .processes()
      .filter(({ command }) => command.startsWith(process.execPath))
      .map(({ pid, command }) => [
        command,
        (/VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))[1] * KIB) / MIB,
      ]);
    console.log(peaks.map(([command, mib]) => `${mib.toFixed(0)} MiB ${command}`).join('\n'));
    expect(peaks.length).toBeGreaterThanOrEqual(8);
    expect(peaks.filter(([, mib]) => mib > 300)).toEqual([]);
    await sandbox.destroy();
  });
});

test.each([
  ['floods its output', 'yes', 'pgrep -x yes'],
  ['fills the disk', 'fallocate -l 20G /filler; cat /dev/zero >/more; touch /run/full; sleep 999', 'ls /run/full'],
  ['forks without end', 'while :; do sleep 999 & done', undefined],
  ['exhausts memory', 'while :; do tail /dev/zero; touch /run/oom; done', 'ls /run/oom'],
])(
  'a command that %s hurts only its own sandbox, which can still be paused and destroyed',
  async (_what, script, check) => {
    const [victim, neighbour] = [await stack.create(), await stack.create()];
    const { process_id } = await victim.call('POST', '/processes', { cmd: 'bash', args: ['-c', script] });
    // Once the limit on tasks is reached no check can start, and bash's complaint about that is the sign.
    const reached = async () =>
      check
        ? (await victim.exec(check)).result.exit_code === 0
        : (await victim.call('GET', `/processes/${process_id}`)).output.bytes > 0;
    await eventually(reached);
    expect(await neighbour.sh('echo fine >/file; cat /file')).toBe('fine');
    expect((await victim.pause()).status).toBe('paused');
    await victim.resume();
    expect(await victim.call('DELETE', `/processes/${process_id}?grace_ms=0`)).toMatchObject({ tree_exited: true });
    await Promise.all([victim.destroy(), neighbour.destroy()]);
  },
);
