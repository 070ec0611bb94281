import { createHash, randomBytes } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { CreateosSandboxClient, CreateosSandboxNotFoundError } from '@nodeops-createos/sandbox';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { buildImageFiles } from '../../host-agent/image/build.ts';
import { sleep } from '../../shared/async.ts';
import { MIB } from '../../shared/units.ts';
import { askKeeper, startKeeper } from '../support/keeper.ts';
import { collect, frames, SHAPE, startStack } from '../support/stack.ts';

let stack;
beforeAll(async () => {
  stack = await startStack({ hosts: 2 });
});
afterAll(() => stack?.remove());

const otherHost = ({ host_id }) => stack.hosts.find(({ id }) => id !== host_id).id;
const sha256 = (bytes) => createHash('sha256').update(bytes).digest('hex');

test('the CreateOS SDK installs a package, starts a process, pauses, and finds both on another host', async () => {
  const client = new CreateosSandboxClient({ baseUrl: stack.url, apiKey: stack.apiKey });
  expect(await client.healthz()).toEqual({ up: true });
  expect((await client.readyz()).ready).toBe(true);
  expect((await client.listShapes()).map(({ id }) => id)).toContain(SHAPE);
  expect((await client.listRootfs()).default).toBe('devbox:1');
  expect((await client.listHosts()).map(({ id, status }) => [id, status])).toEqual([
    ['host-1', 'active'],
    ['host-2', 'active'],
  ]);

  const sandbox = await client.createSandbox({ shape: SHAPE, rootfs: 'devbox:1', name: 'loop', envs: { WHO: 'me' } });
  await sandbox.files.upload('/tmp/hello.deb', readFileSync((await buildImageFiles()).samplePackagePath));
  await sandbox.sh('dpkg -i /tmp/hello.deb');
  await sandbox.sh('cd /etc && (python3 -m http.server 8000 >/dev/null 2>&1 & echo $! >/run/server.pid)');
  await sandbox.waitForPortReady(8000, { timeoutMs: 55_000 });
  const serverStart = 'cut -d" " -f1,22 /proc/$(cat /run/server.pid)/stat';
  const before = (await sandbox.sh(serverStart)).result.stdout;

  await (await sandbox.pause()).waitUntilPaused();
  expect((await client.whoami()).stats).toMatchObject({ running: 0, paused: 1 });
  // The SDK has no way to name a host, so its own transport carries that one field.
  const host_id = otherHost(sandbox.data);
  await client.http.request('POST', `/v1/sandboxes/${sandbox.id}/resume`, { body: { host_id } });
  await sandbox.waitUntilRunning();
  expect(sandbox.data).toMatchObject({ host_id, name: 'loop', envs: ['WHO'] });

  expect((await sandbox.runCommand('hello')).result).toMatchObject({ stdout: 'Hello, world!\n', exit_code: 0 });
  expect((await sandbox.sh(serverStart)).result.stdout).toBe(before);
  expect((await sandbox.sh('curl -s localhost:8000/hostname; echo $WHO')).result.stdout).toBe('loop\nme\n');
  expect(await collect(sandbox.streamCommand('bash', ['-c', 'printf out; exit 3']))).toEqual([
    { type: 'stdout', data: 'out' },
    { type: 'exit', exitCode: 3 },
  ]);
  expect(Buffer.from(await sandbox.files.download('/etc/hostname')).toString()).toBe('loop\n');
  expect((await client.getSandboxByIP(sandbox.ip)).id).toBe(sandbox.id);
  expect((await client.listSandboxes({ status: 'running' })).map(({ id }) => id)).toEqual([sandbox.id]);

  await (await sandbox.pause()).waitUntilPaused();
  await (await sandbox.resume()).waitUntilRunning();
  expect(await sandbox.resize(20480)).toEqual({ id: sandbox.id, disk_mib: 20480 });
  const sizeGib = Number((await sandbox.sh('df --output=size -BG / | tail -1 | tr -dc 0-9')).result.stdout);
  expect(sizeGib).toBe(20);

  await sandbox.destroy();
  await sandbox.waitUntilDestroyed();
  await expect(client.getSandboxByIP(sandbox.ip)).rejects.toBeInstanceOf(CreateosSandboxNotFoundError);
});

test('ten cycles across two hosts keep every byte and the same process', async () => {
  const sandbox = await stack.create();
  const keeper = await startKeeper(sandbox);
  const files = new Map();
  let remembered = '';
  await sandbox.sh('mkdir /data');

  for (let cycle = 0; cycle < 10; cycle++) {
    files.set(`new-${cycle}`, randomBytes(MIB + cycle * 4099));
    await sandbox.write(`/data/new-${cycle}`, files.get(`new-${cycle}`));
    // In place, so that new blocks lie over old ones. Every third patch is zeros, which are stored as nothing.
    const [name, bytes] = [...files][Math.floor(files.size / 2)];
    const patch = cycle % 3 === 0 ? Buffer.alloc(70_000) : randomBytes(70_000);
    patch.copy(bytes, 1000 * cycle);
    await sandbox.write('/run/patch', patch);
    await sandbox.sh(`dd if=/run/patch of=/data/${name} bs=70000 seek=${1000 * cycle} oflag=seek_bytes conv=notrunc`);
    if (cycle % 3 === 2) {
      const [oldest] = files.keys();
      files.delete(oldest);
      await sandbox.call('DELETE', `/files?path=/data/${oldest}`);
    }
    remembered += `<${cycle}>`;
    await askKeeper(sandbox, `<${cycle}>`);

    const paused = await sandbox.pause();
    expect((await sandbox.resume({ host_id: otherHost(paused) })).host_id).toBe(otherHost(paused));

    expect(await askKeeper(sandbox)).toEqual({ ...keeper, remembered });
    // Direct reads come from the restored disk, and not from the restored page cache.
    const hashes = 'cd /data; for f in *; do echo $f $(dd if=$f iflag=direct bs=1M status=none | sha256sum); done';
    const expected = [...files].map(([file, content]) => `${file} ${sha256(content)} -`);
    expect((await sandbox.sh(hashes)).split('\n')).toEqual(expected);
  }
  await sandbox.destroy();
});

test("a resumed guest's clock is right, and new sandboxes are strangers to each other", async () => {
  const pair = [await stack.create(), await stack.create({ disk_mib: 61440 })];
  const facts = 'head -c 16 /dev/urandom | od -An -tx1 | tr -d " "; cat /etc/machine-id; hostname';
  const [first, second] = await Promise.all(pair.map(async (sandbox) => (await sandbox.sh(facts)).split('\n')));
  expect(first).toHaveLength(3);
  for (const [index, fact] of first.entries()) expect(second[index]).not.toBe(fact);
  expect(await pair[1].sh('blockdev --getsize64 /dev/vda')).toBe(`${61440 * MIB}`);
  expect((await pair[0].call('GET', '/processes')).processes).toHaveLength(1);

  await pair[0].pause();
  await sleep(3000);
  await pair[0].resume();
  const askedAt = Date.now();
  const guestNow = Number(await pair[0].sh('date +%s%3N'));
  expect(guestNow).toBeGreaterThan(askedAt - 1000);
  expect(guestNow).toBeLessThan(Date.now() + 1000);
  await Promise.all(pair.map((sandbox) => sandbox.destroy()));
});

test('a pause ends a stream with its process and offset, and reattaching loses and repeats nothing', async () => {
  const sandbox = await stack.create();
  // Each write ends inside a character. After the signal it writes more than the replay buffer holds.
  const script = `
import os, time
def write(first, last):
    for n in range(first, last): os.write(1, b"\\x82\\xac%d\\n\\xe2" % n)
os.write(1, b"\\xe2")
n = 0
while not os.path.exists("/run/go"):
    write(n, n + 1); n += 1; time.sleep(0.005)
os.write(1, b"".join(b"\\x82\\xac%d\\n\\xe2" % i for i in range(n, 200000)) + b"\\x82\\xac")`;
  const response = await sandbox.send('POST', '/exec', { cmd: 'python3', args: ['-c', script], stream: true });
  let text = '';
  let pausing;
  let last;
  for await (last of frames(response)) {
    text += last.stdout ?? '';
    if (text.length > 100) pausing ??= sandbox.pause();
  }
  expect(last).toMatchObject({ process_id: response.headers.get('x-process-id'), offset: expect.any(Number) });
  expect(last.error).toContain(last.process_id);

  await sandbox.resume({ host_id: otherHost(await pausing) });
  await sandbox.sh('touch /run/go; sleep 2');
  const rest = await collect(
    frames(await sandbox.send('GET', `/processes/${last.process_id}/connect?after=${last.offset}`)),
  );
  expect(rest.at(-1)).toEqual({ type: 'exit', exit_code: 0 });
  text += Buffer.concat(rest.map(({ data_base64 = '' }) => Buffer.from(data_base64, 'base64'))).toString();
  expect(sha256(text)).toBe(sha256(`${Array.from({ length: 200_000 }, (_, n) => `€${n}\n`).join('')}€`));

  const buffered = sandbox.exec('echo early; touch /run/began; until [ -e /run/end ]; do sleep 0.2; done; echo late');
  await sandbox.sh('until [ -e /run/began ]; do sleep 0.1; done; sleep 1');
  await sandbox.pause();
  const { result, process_id, offset } = await buffered;
  await sandbox.sh('touch /run/end');
  const after = await collect(frames(await sandbox.send('GET', `/processes/${process_id}/connect?after=${offset}`)));
  expect(result.stdout + after.map(({ data_base64 = '' }) => atob(data_base64)).join('')).toBe('early\nlate\n');
  await sandbox.destroy();
});

test('a reboot and a cold resume keep the files and drop the processes', async () => {
  const sandbox = await stack.create({ name: 'cold' });
  await startKeeper(sandbox);
  const state = 'cat /root/kept; hostname; pgrep -cx bash; true';
  await sandbox.sh('echo one >/root/kept');
  await sandbox.reboot();
  expect(await sandbox.sh(state)).toBe('one\ncold\n1');

  await startKeeper(sandbox);
  await sandbox.sh('echo two >/root/kept');
  await sandbox.resume({ cold: true, host_id: otherHost(await sandbox.pause()) });
  expect(await sandbox.sh(state)).toBe('two\ncold\n1');

  const keeper = await startKeeper(sandbox);
  await sandbox.resume({ host_id: otherHost(await sandbox.pause()) });
  expect(await askKeeper(sandbox)).toEqual(keeper);
  await sandbox.destroy();
});
