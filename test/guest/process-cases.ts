import { randomBytes } from 'node:crypto';
import { expect, test } from 'vitest';
import { newProcessId } from '../../shared/process-ids.ts';
import { MIB } from '../../shared/units.ts';
import { LONG_MS, until } from './guest-vm.ts';

const refused = (code, details = {}) => expect.objectContaining({ code, details: expect.objectContaining(details) });

export function processCases(box) {
  const alive = async (pid) => (await box.guest.stat(`/proc/${pid}`).catch(() => undefined)) !== undefined;

  test('exec passes on arguments, directory, environment, streams and exit code', async () => {
    const script = 'echo "$1|$PWD|$A|$HOME" > /dev/stdout; cat /dev/stdin > /dev/stderr; exit 7';
    const request = { cmd: 'sh', args: ['-c', script, 'sh', '$x 日本'], cwd: '/tmp', env: { A: 'b=c' } };
    expect(await box.exec({ ...request, stdin: Buffer.from('in') })).toMatchObject({
      stdout: '$x 日本|/tmp|b=c|/root\n',
      stderr: 'in',
      exitCode: 7,
      timedOut: false,
    });
  });

  test('binary input larger than any buffer comes back whole', async () => {
    const stdin = randomBytes(3 * MIB);
    expect((await box.exec({ cmd: 'cat', stdin })).bytes('stdout').equals(stdin)).toBe(true);
  });

  test('a child inherits no signal setting, descriptor or OOM immunity', async () => {
    const { stdout } = await box.exec({
      cmd: 'grep',
      args: ['-hE', '^(Sig(Blk|Ign)|0$)', '/proc/self/status', '/proc/self/oom_score_adj'],
    });
    expect(stdout).toBe('SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n0\n');
    expect(await box.sh('ls /proc/$$/fd; cat /proc/$PPID/oom_score_adj')).toBe('0\n1\n2\n-1000');
  });

  test.each([
    [{ cmd: 'no-such-tool' }, 'command not found'],
    [{ cmd: 'ls', env: { PATH: '/nowhere' } }, 'command not found'],
    [{ cmd: '/etc/passwd' }, 'permission denied'],
    [{ cmd: '/etc/passwd', user: 'nobody' }, 'permission denied'],
    [{ cmd: 'ls', cwd: '/nowhere' }, 'working directory /nowhere'],
    [{ cmd: 'ls', user: 'stranger' }, 'no user stranger'],
    [{ cmd: 'ls', args: ['a\0b'] }, 'NUL'],
    [{ cmd: 'ls', args: ['a'.repeat(200_000)] }, 'too long'],
  ])('a command that cannot start says why (%#)', async (request, reason) => {
    const error = await box.guest.spawn(request).catch((failure) => failure);
    expect(error).toEqual(refused('invalid_request', { spawn_failed: true }));
    expect(error.message).toContain(reason);
  });

  test('a command runs as another user', async () => {
    const script = 'echo $(id -u) $(id -G) $HOME $PWD > /dev/stdout';
    await box.sh('echo ada:x:1000:1000::/srv:/bin/sh >> /etc/passwd; echo crew:x:2000:ada >> /etc/group');
    expect(await box.sh(script, { user: 'ada' })).toBe('1000 1000 2000 /srv /srv');
    expect(await box.sh(script, { user: '4321:crew' })).toBe('4321 2000 / /');
  });

  test('a timeout kills the whole tree, setsid or not', async () => {
    const result = await box.exec(box.bash('setsid sleep 999 & wait', { timeoutMs: 1500 }));
    expect(result).toMatchObject({ exitCode: null, signal: 'SIGKILL', timedOut: true });
    expect(await box.guest.wait(result.id, 'tree', LONG_MS)).toMatchObject({ tree_exited: true });
  });

  test('a kill for memory is put down to the command that had it, and not to the next', async () => {
    const hungry = await box.exec(box.bash('dd if=/dev/zero of=/dev/null bs=150M count=1; exit 0'));
    expect(hungry).toMatchObject({ exitCode: 0, outOfMemory: true });
    expect((await box.exec(box.bash('kill -9 $$'))).outOfMemory).toBeUndefined();
  });

  test('terminate asks first, then kills', async () => {
    const polite = await box.guest.spawn(box.bash('trap "exit 3" TERM; echo; sleep 999 & wait'));
    const deaf = await box.guest.spawn(box.bash('trap "" TERM; setsid sleep 999 & echo $!; wait'));
    await box.guest.read(polite.process_id, 0, LONG_MS);
    const pid = Number((await box.guest.read(deaf.process_id, 0, LONG_MS)).chunks[0].data.toString());
    await expect(box.guest.wait(deaf.process_id, 'leader', 20)).rejects.toEqual(refused('timeout'));
    expect(await box.guest.terminate(polite.process_id, LONG_MS)).toMatchObject({ exit_code: 3, tree_exited: true });
    expect(await box.guest.terminate(deaf.process_id, 200)).toMatchObject({ signal: 'SIGKILL', state: 'exited' });
    // Its entry goes only when PID 1 has reaped it.
    await until(async () => !(await alive(pid)));
  });

  test('input arrives in order until stdin is closed', async () => {
    const { process_id: id } = await box.guest.spawn({ cmd: 'sh', args: ['-c', 'cat; echo end; exec sleep 999'] });
    expect([await box.guest.input(id, Buffer.from('a')), await box.guest.input(id, Buffer.from('b'))]).toEqual([1, 2]);
    await box.guest.closeStdin(id);
    for (const call of [
      box.guest.input(id, Buffer.from('c')),
      box.guest.closeStdin(id),
      box.guest.resize(id, 1, 1),
    ].map((c) => c.catch((e) => e))) {
      expect(await call).toEqual(refused('conflict'));
    }
    await until(async () => (await box.guest.getProcess(id)).output.bytes === 6);
    await box.guest.signal(id, 'SIGUSR1');
    expect(await box.collect(id)).toMatchObject({ stdout: 'abend\n', signal: 'SIGUSR1' });
    await expect(box.guest.signal(id, 'SIGINT')).rejects.toEqual(refused('conflict'));
    await expect(box.guest.getProcess(newProcessId('process'))).rejects.toEqual(refused('not_found'));
  });

  test('a terminal has a login shell, a size, job control and a foreground process', async () => {
    const { process_id: id, ...details } = await box.guest.spawn({ pty: { rows: 24, cols: 80 } });
    expect(details).toMatchObject({ kind: 'pty', cmd: '/bin/bash', args: ['-l'], state: 'running' });
    const inFront = (cmd) => until(async () => (await box.guest.getProcess(id)).foreground?.cmd === cmd);
    await box.guest.resize(id, 50, 132);
    await box.guest.input(id, Buffer.from('stty size < /dev/tty; sleep 999\n'));
    await inFront('sleep');
    await box.guest.input(id, Buffer.from('\x03'));
    await inFront('/bin/bash');
    await expect(box.guest.closeStdin(id)).rejects.toEqual(refused('conflict'));
    await box.guest.input(id, Buffer.from('sleep 999 & exit 4\n'));
    expect(await box.collect(id)).toMatchObject({ pty: expect.stringContaining('50 132\r\n'), exitCode: 4 });
    await box.guest.terminate(id, 0);
  });

  test('a terminal loses none of its last output', async () => {
    const { pty } = await box.exec({ cmd: 'seq', args: ['20000'], pty: { rows: 24, cols: 80 } });
    expect(pty).toBe(Array.from({ length: 20000 }, (_, index) => `${index + 1}\r\n`).join(''));
  });

  test('held output blocks the process, and released output is evicted', async () => {
    const id = newProcessId('process');
    await box.guest.exec(id, { cmd: 'head', args: ['-c', '4M', '/dev/zero'] }, 0);
    await until(async () => (await box.guest.getProcess(id)).output.bytes === MIB);
    await expect(box.guest.wait(id, 'leader', 300)).rejects.toEqual(refused('timeout'));
    expect((await box.guest.read(id, 0, 0)).chunks[0].seq).toBe(1);
    await box.guest.release(id);
    const { output } = await box.guest.wait(id, 'leader', LONG_MS);
    const evicted = refused('output_evicted', { oldest_available_seq: output.oldest_seq });
    await expect(box.guest.read(id, 0, 0)).rejects.toEqual(evicted);
    expect((await box.guest.read(id, output.oldest_seq - 1, 0)).chunks[0].seq).toBe(output.oldest_seq);
    await expect(box.guest.read(id, output.newest_seq + 9, 0)).rejects.toEqual(refused('invalid_request'));
  });

  test('an interrupted exec lives on, and is read again by its id', async () => {
    const id = newProcessId('process');
    const reason = new Error('paused');
    const failure = box.guest.exec(id, { cmd: 'head', args: ['-n', '1'] }, LONG_MS).catch((error) => error);
    await until(() => box.guest.getProcess(id).catch(() => false));
    box.guest.interrupt(reason);
    expect(await failure).toBe(reason);
    await box.guest.input(id, Buffer.from('still here\n'));
    expect(await box.collect(id)).toMatchObject({ stdout: 'still here\n', exitCode: 0 });
  });

  test("a slow reader gets all of the leader's output, though a child keeps the pipes open", async () => {
    const id = newProcessId('exec');
    await box.guest.exec(id, box.bash(`sleep 999 & head -c ${MIB + 30_000} /dev/zero`), 0);
    await box.guest.wait(id, 'leader', LONG_MS);
    await expect(box.guest.wait(id, 'tree', 3000)).rejects.toEqual(refused('timeout'));
    expect((await box.collect(id)).bytes('stdout')).toHaveLength(MIB + 30_000);
    await box.guest.terminate(id, 0);
  });

  test('a background child outlives its exec, that timeout and the eviction of records', async () => {
    const started = await box.exec(box.bash('sleep 999 & echo $!', { timeoutMs: 5000 }));
    expect(await box.guest.getProcess(started.id)).toMatchObject({ leader_exited: true, tree_exited: false });
    const args = Array.from({ length: 50 }, () => 'x'.repeat(1000));
    const first = await box.exec({ cmd: 'true', args });
    expect((await box.guest.getProcess(first.id)).args.join('').length).toBeLessThan(4096);
    for (let count = 0; count < 128; count++) await box.exec({ cmd: 'true' });
    const ids = (await box.guest.listProcesses()).map((details) => details.process_id);
    expect(ids).toHaveLength(128);
    expect(ids).not.toContain(first.id);
    await expect(box.guest.wait(started.id, 'tree', 3000)).rejects.toEqual(refused('timeout'));
    expect(await alive(Number(started.stdout))).toBe(true);
    await box.guest.terminate(started.id, 0);
    expect(Number(await box.sh('ls /proc/$PPID/fd | wc -l'))).toBeLessThan(50);
  });
}
