import { createHash, randomBytes } from 'node:crypto';
import { expect, test } from 'vitest';
import { run } from '../../host-agent/system/run.ts';
import { MIB } from '../../shared/units.ts';
import { pieces, until } from './guest-vm.ts';

const codeOf = (call) =>
  call.then(
    () => 'succeeded',
    (error) => error.code,
  );

export function fileCases(box) {
  test.each([0, 1, MIB, 5 * MIB + 1])('a file of %i bytes goes in and out', async (size) => {
    const data = randomBytes(size);
    const path = `/data/${size}/é 日本 🦥 "$x"`;
    expect(await box.put(path, data.subarray(0, 777), data.subarray(777))).toBe(size);
    const { body, ...file } = await box.guest.readFile(path);
    expect(file).toEqual({ mode: 0o644, size });
    expect(Buffer.concat(await body.toArray()).equals(data)).toBe(true);
    expect(await box.sh(`sha256sum < '${path}'`)).toContain(createHash('sha256').update(data).digest('hex'));
  });

  test('a write keeps mode and owner, and goes through symlinks', async () => {
    await box.sh(
      'cd /data; echo old > real; chown 7:8 real; chmod 4750 real; ln -s real link; ln -s new/made dangling',
    );
    await box.put('/data/link', 'new');
    await box.guest.writeFile('/data/dangling', pieces(['made']), { mode: 0o600 });
    expect(await box.guest.stat('/data/real')).toMatchObject({ type: 'file', size: 3, mode: '4750', uid: 7, gid: 8 });
    expect(await box.guest.stat('/data/link')).toMatchObject({ name: 'link', type: 'symlink', link_target: 'real' });
    expect(await box.guest.stat('/data/new/made')).toMatchObject({ size: 4, mode: '0600' });
  });

  test('a body that fails leaves the old file and nothing else', async () => {
    await box.put('/atomic/file', 'old');
    const reason = new Error('client went away');
    async function* broken() {
      yield* pieces([Buffer.alloc(3 * MIB)]);
      throw reason;
    }
    await expect(box.guest.writeFile('/atomic/file', broken())).rejects.toBe(reason);
    await until(async () => (await box.guest.listDirectory('/atomic', 0, 9)).total === 1);
    expect((await box.get('/atomic/file')).toString()).toBe('old');
  });

  test('each change is on the disk when it is answered', async () => {
    /** What a boot would find now: a copy of the disk, with its journal replayed. */
    const afterCrash = async (request) => {
      const script = 'cp "$1" "$2"; e2fsck -y -E journal_only "$2" >&2; debugfs -R "$3" "$2"; rm "$2"';
      const found = await run('sh', ['-c', script, 'sh', box.diskPath, `${box.dir}/crashed`, request]);
      return found
        .replace(/^\/\d+\/\d+\/\d+\/\d+\/([^/]*)\/.*$/gm, '$1')
        .split('\n')
        .filter((name) => !/^\.*$/.test(name))
        .sort();
    };
    await box.put('/durable/file', 'text');
    expect(await afterCrash('cat /durable/file')).toEqual(['text']);
    await box.guest.makeDirectory('/durable/folder');
    expect(await afterCrash('ls -p /durable')).toEqual(['file', 'folder']);
    await box.guest.move('/durable/file', '/durable/moved', false);
    expect(await afterCrash('ls -p /durable')).toEqual(['folder', 'moved']);
    await box.guest.remove('/durable/moved', false);
    expect(await afterCrash('ls -p /durable')).toEqual(['folder']);
  });

  test('what is not a file is refused without hanging', async () => {
    await box.sh('mkfifo /data/fifo; ln -s loop /data/loop');
    for (const path of ['/data', '/data/fifo', '/dev/zero', '/data/loop', '/data/real/below']) {
      expect([path, await codeOf(box.get(path)), await codeOf(box.put(path, 'x'))]).toEqual([
        path,
        'invalid_request',
        'invalid_request',
      ]);
    }
    expect(await codeOf(box.get('/data/missing'))).toBe('not_found');
    expect(await codeOf(box.guest.listDirectory('/data/fifo', 0, 9))).toBe('invalid_request');
  });

  test('generated files are read to their real end', async () => {
    expect((await box.guest.readFile('/proc/version')).size).toBeUndefined();
    expect((await box.get('/proc/version')).toString()).toMatch(/^Linux .*\n$/);
    expect((await box.get('/sys/class/net/eth0/operstate')).toString()).toBe('up\n');
  });

  test('a download fails if its file shrinks', async () => {
    await box.sh('truncate -s 64M /data/shrinks');
    const { body } = await box.guest.readFile('/data/shrinks');
    await box.sh(': > /data/shrinks');
    expect(await codeOf(body.toArray())).toBe('conflict');
  });

  test('a listing is sorted and paged, whatever the names', async () => {
    await box.sh(`mkdir /many; cd /many; touch {1000..3999} é $'\\xff' $'a\\nb'`);
    const names = async (offset, limit) =>
      (await box.guest.listDirectory('/many', offset, limit)).entries.map((e) => e.name);
    expect(await box.guest.listDirectory('/many', 5, 2)).toMatchObject({
      total: 3003,
      entries: [{ path: '/many/1005' }, { path: '/many/1006' }],
    });
    expect(await names(2999, 9)).toEqual(['3999', 'a\nb', 'é', '\ufffd']);
    await box.sh('rm /many/[123]*; mkdir -p /many/a/b; ln -s /data /many/a/link');
  });

  test('move and remove refuse to lose anything unasked', async () => {
    await box.put('/move/a', 'a');
    await box.put('/move/b', 'b');
    expect(await codeOf(box.guest.move('/move/a', '/move/b', false))).toBe('conflict');
    expect(await codeOf(box.guest.move('/move/none', '/move/c', false))).toBe('not_found');
    expect(await codeOf(box.guest.move('/move', '/move/in/side', false))).toBe('invalid_request');
    await box.guest.move('/move/a', '/move/b', true);
    await box.guest.move('/move/b', '/move/deep/c', false);
    expect((await box.get('/move/deep/c')).toString()).toBe('a');
    expect(await codeOf(box.guest.remove('/many', false))).toBe('conflict');
    expect(await codeOf(box.guest.remove('/', true))).toBe('invalid_request');
    await box.guest.remove('/many', true);
    expect(await codeOf(box.guest.stat('/many'))).toBe('not_found');
    expect(await codeOf(box.guest.stat('/data/real'))).toBe('succeeded');
  });
}
