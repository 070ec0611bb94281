// A host whose disk accepts writes and then fails to store them.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { mountThinDisk } from '../support/faults/thin-disk.ts';
import { askKeeper, startKeeper } from '../support/keeper.ts';
import { eventually, startStack, stockedDataDir } from '../support/stack.ts';
import { whileStopped } from '../support/vmms.ts';

const LOST = "The host's disk lost data";

let stack;
let disk;
beforeAll(async () => {
  const dataDir = await stockedDataDir();
  disk = await mountThinDisk(join(dataDir, 'hosts', 'host-1', 'storage'), 768);
  stack = await startStack({ dataDir, env: { TORPOR_HOST_DISK_RESERVE_MIB: '64' } });
});
afterEach(() => stack.destroyAll());
afterAll(async () => {
  await stack?.stop();
  await disk?.unmount();
  await stack?.remove();
});

const runsOn = (sandbox) =>
  eventually(async () => {
    const { status, reason } = await sandbox.view();
    return status === 'running' && reason?.includes(LOST);
  });

test('a pause whose saved memory is lost leaves the guest running, and a reboot keeps its whole disk', async () => {
  const sandbox = await stack.create();
  const keeper = await startKeeper(sandbox);
  await sandbox.sh('echo newest >/root/file; head -c 96M /dev/urandom >/dev/shm/data; sync');
  await disk.exhaust(16);
  // An upload that is quicker than the disk would take the right bytes from the page cache.
  const { pausing } = await whileStopped(stack.pidOf('embedded-service.js s3'), async () => {
    const pausing = sandbox.send('POST', '/pause');
    const log = join(disk.dir, 'server.log');
    await eventually(() => readFileSync(log, 'utf8').includes('could not sync a capture'));
    await disk.writeBack();
    return { pausing };
  });
  await pausing;
  await runsOn(sandbox);
  expect(await askKeeper(sandbox)).toEqual(keeper);
  await expect(sandbox.pause()).rejects.toThrow(LOST);

  await sandbox.reboot();
  await sandbox.pause();
  expect(await sandbox.sh('cat /root/file')).toBe('newest');
});

test('lost writes fail a checkpoint and a rollback, and the way back to the durable point is open', async () => {
  const sandbox = await stack.create();
  await sandbox.sh('echo durable >/root/file');
  const durable = await sandbox.call('POST', '/snapshots', {});
  const checkpoint = (id) => stack.api.call('GET', `/v1/snapshots/${id}`);
  await eventually(async () => (await checkpoint(durable.id)).status === 'ready');
  await sandbox.sh('echo newest | tee /root/file >/dev/shm/file; sync');
  await disk.exhaust();
  await expect(sandbox.sh('dd if=/dev/urandom of=/root/data bs=1M count=32 conv=fsync')).rejects.toThrow('error');
  await disk.writeBack();

  await expect(sandbox.call('POST', '/snapshots', {})).rejects.toThrow(LOST);
  await expect(sandbox.call('POST', '/rollback', { snapshot_id: durable.id })).rejects.toThrow(LOST);
  await runsOn(sandbox);
  expect(`${await sandbox.read('/dev/shm/file')}`).toBe('newest\n');

  await expect(sandbox.reboot()).rejects.toThrow('go back to last_durable_at');
  await sandbox.resume();
  expect(await sandbox.sh('cat /root/file')).toBe('durable');
  await sandbox.pause();
});
