// Files on a bucket that are still open when their writer's memory is given up.
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { Undo } from '../../shared/undo.ts';
import { eventually, startStack } from '../support/stack.ts';
import { INSTALL_TIMEOUT_MS } from '../support/tools.ts';
import { refuse, startStore } from './support.ts';

const undo = new Undo();
let store;
let stack;

beforeAll(async () => {
  store = await startStore(undo);
  stack = await startStack();
  undo.add(() => stack.remove());
  await stack.api.call('POST', '/v1/disks', {
    name: 'data',
    kind: 's3',
    config: store.config,
    credentials: store.credentials,
  });
}, INSTALL_TIMEOUT_MS);
afterEach(() => {
  store.intercept = undefined;
  return stack.destroyAll();
});
afterAll(() => undo.run());

const create = () => stack.create({ disks: [{ disk_id: 'data', mount_path: '/data' }] });
const stored = (name) => store.text(name).catch(() => undefined);
const lastReason = async (sandbox) =>
  (await sandbox.call('GET', '/events?limit=500')).data.findLast(({ type }) => type === 'transition').reason;

/** Starts a process that writes to the file and never closes it. */
async function keepOpen(sandbox, name, script = `exec >/data/${name}; printf ${name}; kill -STOP $$`) {
  const { pid } = await sandbox.call('POST', '/processes', { cmd: 'bash', args: ['-c', script] });
  await sandbox.sh(`until grep -q stopped /proc/${pid}/status; do sleep 0.2; done`);
  expect(await stored(name)).not.toBe(name);
}

test('they are uploaded and named when a paused sandbox is rolled back, resumed cold or destroyed', async () => {
  const sandbox = await create();
  const { id: snapshot_id } = await sandbox.call('POST', '/snapshots', {});
  await eventually(async () => (await stack.api.call('GET', `/v1/snapshots/${snapshot_id}`)).status === 'ready');
  const endings = {
    rollback: () => sandbox.call('POST', '/rollback', { snapshot_id }),
    cold: () => sandbox.resume({ cold: true }),
    destroy: () => sandbox.call('DELETE', ''),
  };
  for (const [name, end] of Object.entries(endings)) {
    await keepOpen(sandbox, name);
    expect((await sandbox.pause()).reason).toBeUndefined();
    const { reason } = await end();
    expect([await stored(name), reason]).toEqual([name, expect.stringContaining(`/data/${name} is open`)]);
    await eventually(async () => (await lastReason(sandbox)) === reason);
  }
});

test('so are those of a running one, a mapped file included, and one that the store refuses is named as lost', async () => {
  const sandbox = await create();
  const mapped = `import mmap, os, signal
fd = os.open('/data/mapped', os.O_RDWR | os.O_CREAT); os.ftruncate(fd, 6); m = mmap.mmap(fd, 6, trackfd=False); os.close(fd)
m[:] = b'mapped'; os.kill(os.getpid(), signal.SIGSTOP)`;
  await sandbox.write('/mapped.py', mapped);
  await keepOpen(sandbox, 'mapped', 'exec python3 /mapped.py');
  for (const name of ['plain', 'refused']) await keepOpen(sandbox, name);
  store.intercept = (incoming, response) =>
    incoming.method === 'PUT' && incoming.url.includes('refused') && refuse(incoming, response, 403, 'AccessDenied');

  const { reason } = await sandbox.destroy();
  expect([await stored('mapped'), await stored('plain')]).toEqual(['mapped', 'plain']);
  expect(reason).toContain('/data/refused did not reach the bucket');
  expect(reason).toContain('/data/mapped, /data/plain, /data/refused are open');
});
