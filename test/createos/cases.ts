// The official CreateOS SDK, given only a base URL and a key. The cases share one sandbox, and run in order.
import { readFileSync } from 'node:fs';
import { get } from 'node:http';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { text } from 'node:stream/consumers';
import * as sdk from '@nodeops-createos/sandbox';
import { beforeAll, expect } from 'vitest';
import { scaled } from '../../shared/timeouts.ts';
import { collect, SHAPE } from '../support/stack.ts';
import { completeness, exercises } from './surface.ts';

const SSH_KEY = `ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI${'A'.repeat(43)}`;
const WAIT = { timeoutMs: scaled(120_000) };
const SELF = `
  import { once } from 'node:events';
  import { selfDelete, selfPause } from './self.mjs';
  await selfPause('waiting');
  await once(process.stdin, 'data');
  await selfDelete('finished');`;

const ids = (items) => items.map(({ id }) => id);

export function createosCases(shared) {
  let settings;
  let client;
  let box;
  const stdout = async (script, of = box) => (await of.runCommand('bash', ['-c', script])).result.stdout.trim();

  beforeAll(async () => {
    settings = { baseUrl: shared.stack.url, apiKey: shared.stack.apiKey };
    client = sdk.createClient(settings);
    const request = { shape: SHAPE, rootfs: 'devbox:1', name: 'official', envs: { GREETING: 'hello' } };
    box = await client.createSandbox(request);
  });

  completeness();

  exercises(
    {
      functions: 'createClient',
      CreateosSandboxClient: 'baseUrl healthz readyz whoami listShapes listRootfs listHosts iterateHosts',
    },
    'describes the service',
    async () => {
      expect(sdk.createClient(settings).baseUrl).toBe(shared.stack.url);
      expect(await client.healthz()).toEqual({ up: true });
      expect(await client.readyz()).toEqual({ ready: true });
      const { user_id, stats } = await client.whoami();
      expect(user_id).toMatch(/\w/);
      expect(stats.running).toBeGreaterThan(0);
      expect(stats.total).toBe((await client.listSandboxes()).length);
      expect(await client.listShapes()).toContainEqual({ id: SHAPE, vcpu: 1, mem_mib: 256, default_disk_mib: 10240 });
      expect(await client.listRootfs()).toMatchObject({ rootfs: ['devbox:1'], default: 'devbox:1' });
      const hosts = ids(shared.stack.hosts).map((id) => ({ id, status: 'active', free_mib: expect.any(Number) }));
      expect(await client.listHosts()).toMatchObject(hosts);
      expect(await collect(client.iterateHosts())).toMatchObject(hosts);
    },
  );

  exercises(
    {
      CreateosSandboxClient: 'getSandbox getSandboxByIP listSandboxes iterateSandboxes',
      Sandbox: 'connect id name ip status data toJSON refresh',
    },
    'finds a sandbox',
    async () => {
      const view = { id: box.id, name: 'official', ip: box.ip, status: 'running', mem_mib: 256, envs: ['GREETING'] };
      expect([box.name, box.status]).toEqual(['official', 'running']);
      expect((await box.refresh()).data).toMatchObject(view);
      expect((await client.getSandbox(box.id)).toJSON()).toMatchObject(view);
      expect((await client.getSandboxByIP(box.ip)).data).toMatchObject(view);
      expect((await sdk.Sandbox.connect(box.id, settings)).data).toMatchObject(view);
      expect(ids(await client.listSandboxes({ status: 'running' }))).toContain(box.id);
      expect(ids(await client.listSandboxes({ status: 'destroyed' }))).not.toContain(box.id);
      expect(ids(await collect(client.iterateSandboxes({ limit: 1 })))).toEqual([box.id]);
    },
  );

  exercises(
    { CreateosSandboxHttp: 'request requestRaw fetchAllPages iteratePages stream throwForResponse' },
    'makes raw calls, and gets typed errors',
    async () => {
      const { http } = client;
      expect(await http.request('GET', '/v1/shapes', { query: { limit: 2 } })).toMatchObject({
        pagination: { count: 2 },
      });
      expect(await http.fetchAllPages('GET', '/v1/shapes')).toHaveLength(11);
      expect(await collect(http.iteratePages('GET', '/v1/shapes', {}, { cap: 3 }))).toHaveLength(3);
      const body = { cmd: 'false', stream: true };
      expect(await collect(http.stream('POST', `/v1/sandboxes/${box.id}/exec`, { body }))).toContainEqual(
        expect.objectContaining({ exit_code: 1 }),
      );
      const missing = await http.requestRaw('GET', '/v1/sandboxes/sb-unknown');
      const error = await http.throwForResponse(missing, 'GET').catch((thrown) => thrown);
      expect(error).toBeInstanceOf(sdk.CreateosSandboxNotFoundError);
      expect(error).toMatchObject({ code: 'not_found', requestId: missing.headers.get('x-request-id') });

      const stranger = sdk.createClient({ ...settings, apiKey: 'wrong' });
      await expect(stranger.whoami()).rejects.toBeInstanceOf(sdk.CreateosSandboxAuthError);
      await expect(client.createSandbox({ shape: 'huge' })).rejects.toBeInstanceOf(sdk.CreateosSandboxValidationError);
    },
  );

  exercises(
    { Sandbox: 'runCommand streamCommand sh', SandboxFiles: 'upload download' },
    'runs commands and moves files',
    async () => {
      const script = ['-c', 'echo $GREETING; echo oops >&2; exit 3'];
      expect((await box.runCommand('bash', script)).result).toMatchObject({
        stdout: 'hello\n',
        stderr: 'oops\n',
        exit_code: 3,
      });
      const events = (await collect(box.streamCommand('bash', script))).filter(({ type }) => type !== 'heartbeat');
      expect(events.at(-1)).toEqual({ type: 'exit', exitCode: 3 });
      expect(events).toContainEqual({ type: 'stdout', data: 'hello\n' });
      expect(events).toContainEqual({ type: 'stderr', data: 'oops\n' });

      await box.files.upload('/work/in', new Uint8Array([0, 255, 10]));
      expect((await box.sh('cat /work/in /work/in | tee /work/out | wc -c')).result.stdout).toBe('6\n');
      expect([...new Uint8Array(await box.files.download('/work/out'))]).toEqual([0, 255, 10, 0, 255, 10]);
      await expect(box.sh('exit 7')).rejects.toThrow(/7/);
    },
  );

  exercises(
    { Sandbox: 'setAutoPause addSSHPubkeys resize getEgress setEgress getBandwidth rechargeBandwidth' },
    'changes settings',
    async () => {
      expect((await box.setAutoPause(3600)).data.auto_pause_after_seconds).toBe(3600);
      expect((await box.setAutoPause(null)).data.auto_pause_after_seconds).toBeUndefined();
      expect(await box.addSSHPubkeys([`${SSH_KEY} a comment`])).toEqual({ count: 1 });
      expect(await box.resize(20480)).toEqual({ id: box.id, disk_mib: 20480 });
      expect(await stdout('cat /root/.ssh/authorized_keys')).toContain(SSH_KEY);
      expect(Number(await stdout('df -m --output=size / | tail -1'))).toBeGreaterThan(15_000);

      const rules = { id: box.id, egress: ['api.example.com'] };
      expect(await box.setEgress(['API.example.com'])).toEqual(rules);
      expect(await box.getEgress()).toEqual(rules);
      expect(await box.setEgress(null)).toEqual({ id: box.id, egress: [] });
      const unmetered = { id: box.id, quota_bytes: -1, used_bytes: 0, remaining_bytes: -1, capped: false };
      expect(await box.getBandwidth()).toMatchObject(unmetered);
      expect(await box.rechargeBandwidth(1000)).toMatchObject(unmetered);
    },
  );

  exercises({ Sandbox: 'setIngress waitForPortReady previewUrl' }, 'previews a server', async () => {
    const serve = `$s = IO::Socket::INET->new(LocalPort => 8000, Listen => 8); $SIG{PIPE} = "IGNORE";
      while ($c = $s->accept) { while (<$c>) { last if /^\\r$/ } print $c "HTTP/1.0 200 OK\\r\\n\\r\\nserved"; close $c }`;
    await stdout(`perl -MIO::Socket::INET -e '${serve}' >/dev/null 2>&1 &`);
    expect(await box.waitForPortReady(8000, WAIT)).toBe(box);
    expect((await box.setIngress(true)).data.ingress_enabled).toBe(true);
    const headers = { host: new URL(box.previewUrl(8000)).host };
    expect(await text(await new Promise((resolve) => get(shared.stack.url, { headers }, resolve)))).toBe('served');
  });

  exercises(
    { NetworksApi: 'create get list iterate delete', Sandbox: 'attachNetwork detachNetwork' },
    'joins a private network',
    async () => {
      const network = await client.networks.create({ name: 'team' });
      expect(network).toMatchObject({ id: expect.stringMatching(/^net-/), name: 'team' });
      expect(await box.attachNetwork(network.id)).toEqual({ ok: true });
      expect((await client.networks.get('team')).members).toMatchObject([{ sandbox_id: box.id, ip: box.ip }]);
      expect(await stdout('getent ahostsv4 official.team.fc.local')).toContain(box.ip);
      expect(ids(await client.networks.list())).toEqual([network.id]);
      await expect(client.networks.delete(network.id)).rejects.toMatchObject({ statusCode: 409 });
      expect(await box.detachNetwork(network.id)).toEqual({ ok: true });
      expect(await client.networks.delete(network.id)).toEqual({ ok: true });
      expect(await collect(client.networks.iterate())).toEqual([]);
    },
  );

  exercises(
    {
      functions: 'pollUntil',
      DisksApi: 'create get list iterate rotateCredentials delete',
      Sandbox: 'attachDisk listDisks iterateDisks detachDisk',
    },
    'mounts a bucket',
    async () => {
      const { config, credentials, put } = shared.store;
      await put('notes/a.txt', 'from the bucket');
      const stale = { ...credentials, secret_key: 'not-the-secret' };
      const disk = await client.disks.create({ name: 'notes', kind: 's3', config, credentials });
      expect(disk).toMatchObject({ id: expect.stringMatching(/^disk_/), name: 'notes', kind: 's3', config });
      await expect(client.disks.rotateCredentials('notes', stale)).rejects.toMatchObject({ statusCode: 400 });
      expect(await client.disks.rotateCredentials('notes', credentials)).toMatchObject({
        id: disk.id,
        rotated_at: expect.any(String),
      });
      expect(JSON.stringify(await client.disks.get('notes'))).not.toContain(credentials.secret_key);
      expect(ids(await client.disks.list())).toContain(disk.id);

      const mount = { diskId: disk.id, mountPath: '/mnt/notes' };
      expect(await box.attachDisk({ ...mount, subPath: 'notes' })).toMatchObject({ ok: true });
      const done = ([{ mount_status }]) => mount_status !== 'pending';
      expect(await sdk.pollUntil({ poll: () => box.listDisks(), done, ...WAIT })).toMatchObject([
        { disk_id: disk.id, mount_path: '/mnt/notes', mount_status: 'mounted' },
      ]);
      expect(await stdout('cat /mnt/notes/a.txt')).toBe('from the bucket');
      expect(await box.detachDisk(mount)).toEqual({ detached: true });
      expect(await collect(box.iterateDisks())).toEqual([]);
      expect(await client.disks.delete('notes')).toEqual({ deleted: true });
      expect(ids(await collect(client.disks.iterate()))).not.toContain(disk.id);
    },
  );

  exercises(
    { TemplatesApi: 'create followLogs logs get list iterate delete', CreateosSandboxClient: 'createSandbox' },
    'builds a template',
    async () => {
      const dockerfile = 'FROM nodeops/sandbox:debian\nRUN echo baked-$((6 * 7)) | tee /baked\n';
      const { id, status } = await client.templates.create({ name: 'baked', dockerfile, shape: SHAPE });
      expect(['pending', 'building']).toContain(status);
      const log = await collect(client.templates.followLogs(id));
      expect(log).toContainEqual(expect.objectContaining({ line: 'baked-42' }));
      expect(log.at(-1)).toMatchObject({ final: true, status: 'ready' });
      expect(await client.templates.logs(id)).toContain('baked-42');
      expect(await client.templates.get('baked', { include: 'dockerfile' })).toMatchObject({
        id,
        status: 'ready',
        dockerfile,
      });
      expect(ids(await client.templates.list())).toEqual([id]);

      const made = await client.createSandbox({ shape: SHAPE, rootfs: 'baked' });
      expect(await stdout('cat /baked', made)).toBe('baked-42');
      await made.destroy();
      expect(await client.templates.delete(id)).toEqual({ ok: true });
      expect(await collect(client.templates.iterate())).toEqual([]);
    },
  );

  exercises(
    { Sandbox: 'pause waitUntilPaused fork resume waitUntilRunning destroy waitUntilDestroyed' },
    'pauses, forks, resumes and destroys',
    async () => {
      await stdout('echo remembered > /dev/shm/note');
      expect((await (await box.pause()).waitUntilPaused(WAIT)).status).toBe('paused');
      const child = await box.fork({ start_paused: true, envs: { GREETING: 'hi' } });
      expect((await child.waitUntilPaused(WAIT)).data).toMatchObject({ status: 'paused', forked_from: box.id });
      expect((await (await child.resume()).waitUntilRunning(WAIT)).status).toBe('running');
      expect(await stdout('echo $GREETING $(cat /dev/shm/note)', child)).toBe('hi remembered');
      for (const sandbox of [child, box]) {
        expect(await sandbox.destroy()).toEqual({ id: sandbox.id, status: expect.stringMatching(/^destroy(ing|ed)$/) });
        expect((await sandbox.waitUntilDestroyed(WAIT)).status).toBe('destroyed');
      }
    },
  );

  exercises(
    { functions: 'selfPause selfDelete', Sandbox: 'create' },
    'lets a guest pause and delete itself',
    async () => {
      const guest = await sdk.Sandbox.create({ shape: SHAPE, self_destroy: true }, settings);
      const folder = dirname(createRequire(import.meta.url).resolve('@nodeops-createos/sandbox/package.json'));
      await guest.files.upload('/work/self.mjs', readFileSync(join(folder, 'dist', 'self.js')));
      await guest.files.upload('/work/main.mjs', SELF);
      await stdout('mkfifo /work/go; node /work/main.mjs <>/work/go >/work/log 2>&1 &', guest);
      expect((await guest.waitUntilPaused(WAIT)).status).toBe('paused');
      // This wakes it, and may not be answered before it is gone.
      await stdout('echo > /work/go', guest).catch(() => {});
      await guest.waitUntilDestroyed(WAIT);
      const trail = await client.http.fetchAllPages('GET', `/v1/sandboxes/${guest.id}/events`);
      expect(trail.filter(({ actor, to }) => actor === 'guest' && /ing$/.test(to))).toMatchObject([
        { to: 'pausing', cause: expect.stringContaining('waiting') },
        { to: 'destroying', cause: expect.stringContaining('finished') },
      ]);
    },
  );
}
