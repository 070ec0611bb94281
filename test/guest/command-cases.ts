// What holds for commands and files in a sandbox of `DOCKERFILE`, whether its guest agent is today's or the first
// release's. `context.box` is its SDK handle.
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { eventually } from '../support/stack.ts';

export const DOCKERFILE = `FROM devbox:1
RUN echo app:x:1500:1600::/home/app:/bin/bash >>/etc/passwd && install -d -o 1500 /home/app
ENV PATH=/opt/tool/bin:$PATH
USER app
WORKDIR /srv/app
`;

export function localProject() {
  const folder = mkdtempSync(join(tmpdir(), 'torpor-project-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  mkdirSync(join(folder, 'src'));
  writeFileSync(join(folder, 'src', 'main.c'), 'int main;');
  return folder;
}

export function commandCases(context) {
  const sh = async (script, options) => (await context.box.exec(script, { check: true, ...options })).stdout.trim();

  test('a command ends with its leader, and a child that keeps its output writes on past the timeout', async () => {
    const child = 'until [ -e /tmp/go ]; do sleep 1; done; head -c 3M /dev/zero && echo late >&2 && touch /tmp/wrote';
    const result = await context.box.exec(`(${child}) & seq 30000`, { timeout_ms: 12_000 });
    expect(result).toMatchObject({ exit_code: 0, stderr: '' });
    expect(result.stdout).toBe(Array.from({ length: 30000 }, (_, index) => `${index + 1}\n`).join(''));

    // This one's timeout ends after that of the first.
    const late = context.box.exec('sleep 999 & wait', { timeout_ms: 12_000, check: true });
    await expect(late).rejects.toMatchObject({ result: { exit_code: -1, timed_out: true } });
    await sh('touch /tmp/go');
    await eventually(() => context.box.files.exists('/tmp/wrote'));
  });

  test('a command ends though a child never stops writing, and has the output that passes through a filter', async () => {
    const pid = (await context.box.exec('yes & echo $! >&2', { check: true })).stderr;
    await sh(`kill ${pid}`);
    expect(await sh('cd /tmp && nohup sleep 300 >log 2>&1 & echo up')).toBe('up');
    expect(await sh('mkfifo /tmp/ready; exec > >(echo >/tmp/ready; exec cat); read </tmp/ready; echo filtered')).toBe(
      'filtered',
    );
  });

  test("new files and folders belong to the template's user, also where only root may write", async () => {
    const { files } = context.box;
    await files.write('/made/by/write', 'a');
    await files.mkdir('/made/by/mkdir/../deep');
    await files.move('/made/by/write', '/made/moved/file');
    await files.upload(localProject(), '/made/project');
    await files.write('notes/relative', 'b');
    await files.write('~/at-home', 'c');
    const owners = await sh('find /made /srv/app/notes /home/app/at-home -printf "%U:%G\\n" | uniq -c');
    expect(owners).toBe('12 1500:1600');

    await files.write('/etc/of-root/config', 'old', { user: 'root' });
    await files.write('/etc/of-root/config', 'new');
    expect(await sh('stat -c %u /etc/of-root /etc/of-root/config; ls -A /tmp | grep -c torpor-upload || true')).toBe(
      '0\n0\n0',
    );
    await expect(files.write('/made/none', '', { user: 'stranger' })).rejects.toThrow('no user stranger');
    await expect(files.remove('.', { recursive: true })).rejects.toThrow('absolute path');
  });

  test("a terminal and a login shell keep the template's PATH, and Backspace takes a whole character", async () => {
    expect(await sh(['bash', '-lc', 'echo $PATH'])).toMatch(/^\/opt\/tool\/bin:/);
    const terminal = await context.box.terminal();
    await terminal.write('echo "path=$PATH"; echo re""ady; head -n 1 | od -An -tx1; exit\n');
    let shown = '';
    for await (const { text } of terminal.output()) {
      if (!shown.includes('ready') && `${shown}${text}`.includes('ready')) await terminal.write('aé\x7fb\n');
      shown += text;
    }
    expect(shown).toContain('path=/opt/tool/bin:');
    expect(shown).toContain(' 61 62 0a');
  });

  test('a command that is killed for lack of memory says so, and one that is merely killed does not', async () => {
    const hungry = context.box.exec(['dd', 'if=/dev/zero', 'of=/dev/null', 'bs=150M', 'count=1'], { check: true });
    await expect(hungry).rejects.toMatchObject({
      message: expect.stringContaining('lack of memory'),
      result: { signal: 'SIGKILL', out_of_memory: true },
    });
    expect(await context.box.exec('kill -9 $$')).toEqual({ stdout: '', stderr: '', exit_code: -1, signal: 'SIGKILL' });
    await eventually(async () =>
      (await context.box.events().all()).some(({ outcome }) => outcome === 'killed for lack of memory'),
    );
  });

  test('a command with an idempotency key runs once', async () => {
    const count = () => sh('echo ran >>/tmp/keyed; wc -l </tmp/keyed', { idempotencyKey: 'count' });
    expect([await count(), await count(), await sh('wc -l </tmp/keyed')]).toEqual(['1', '1', '1']);
  });
}
