import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { findCgroupParents } from '../../host-agent/system/cgroup.ts';
import { FIRECRACKER_VERSION } from '../../host-agent/vmm/firecracker/binaries.ts';
import { scaled } from '../../shared/timeouts.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { eventually, handle, startStack } from '../support/stack.ts';

/** It boots three guests, which in an emulated host can take longer than the limit of other tests. */
const LOOP_MS = scaled(12 * MINUTE_MS);
/** Counts, in a variable, the lines that it is sent through one pipe, and answers through another. */
const START_COUNTER = `
  mkfifo /run/ask /run/answer
  setsid sh -c 'n=0; while read _ < /run/ask; do n=$((n + 1)); echo $n > /run/answer; done' >/dev/null 2>&1 </dev/null &`;
const COUNT = 'echo > /run/ask; cat /run/answer';
const BOOT_ID = 'cat /proc/sys/kernel/random/boot_id';
const IDENTITY = 'hostname; cat /etc/machine-id; head -c 16 /dev/urandom | md5sum';

const cgroups = () => readdirSync(findCgroupParents().unified).filter((name) => name.startsWith('torpor-'));
const firecrackers = (id) =>
  readdirSync('/proc').filter((pid) => {
    try {
      return new RegExp(`^/[^\0]*\0--id\0[^\0]*${id.slice(-20)}`, 'i').test(
        readFileSync(`/proc/${pid}/cmdline`, 'utf8'),
      );
    } catch {
      return false;
    }
  });

function printLogs(dir) {
  for (const name of readdirSync(dir)) console.log(`${name}:\n${readFileSync(join(dir, name), 'utf8').slice(-4000)}`);
}

test('the whole loop runs through the HTTP API on Firecracker', { timeout: LOOP_MS }, async () => {
  const cgroupsBefore = cgroups();
  const stack = await startStack({ hosts: 2, vmm: 'firecracker' });
  onTestFinished(({ task }) => {
    // An emulated host takes its disk with it.
    if (task.result?.state === 'fail') printLogs(join(stack.dataDir, 'logs'));
    return stack.remove();
  });
  const { data: hosts } = await stack.api.call('GET', '/v1/hosts');
  expect(hosts.map((host) => host.vmm)).toEqual(Array(2).fill(`Firecracker ${FIRECRACKER_VERSION} on KVM`));

  const sandbox = await stack.create();
  expect(firecrackers(sandbox.id)).toHaveLength(1);
  await sandbox.write('/root/notes.txt', 'written before the pause');
  await sandbox.sh(START_COUNTER);
  expect(await sandbox.sh(COUNT)).toBe('1');
  const firstBoot = await sandbox.sh(BOOT_ID);

  const sibling = await stack.create();
  const [own, other] = [await sandbox.sh(IDENTITY), await sibling.sh(IDENTITY)].map((text) => text.split('\n'));
  expect(own.filter((line) => other.includes(line))).toEqual([]);
  await sibling.destroy();

  for (const count of ['2', '3']) {
    const { host_id: from } = await sandbox.pause();
    await eventually(() => firecrackers(sandbox.id).length === 0);
    const to = stack.hosts.find(({ id }) => id !== from).id;
    expect((await sandbox.resume({ host_id: to })).host_id).toBe(to);
    expect(await sandbox.sh(COUNT)).toBe(count);
    expect(String(await sandbox.read('/root/notes.txt'))).toBe('written before the pause');
    const before = Date.now();
    const guestNow = Number(await sandbox.sh('date +%s%3N'));
    expect(guestNow).toBeGreaterThan(before - 1000);
    expect(guestNow).toBeLessThan(Date.now() + 1000);
  }

  const fork = handle(stack.api, (await sandbox.call('POST', '/fork', {})).id);
  await fork.reach('running');
  expect([await fork.sh(COUNT), await sandbox.sh(COUNT)]).toEqual(['4', '4']);
  expect(await fork.sh('echo changed > /root/notes.txt; cat /run/torpor/forked-from')).toBe(sandbox.id);
  await fork.destroy();

  // This is the same VM's second diff, so it is whole only if the fork's is not forgotten.
  const { id: snapshot_id } = await sandbox.call('POST', '/snapshots', {});
  await eventually(async () => (await stack.api.call('GET', `/v1/snapshots/${snapshot_id}`)).status === 'ready');
  expect(await sandbox.sh(`touch /root/later; ${COUNT}`)).toBe('5');
  await sandbox.call('POST', '/rollback', { snapshot_id });
  await sandbox.reach('running');
  expect(await sandbox.sh(`test ! -e /root/later && { ${COUNT}; }`)).toBe('5');

  await sandbox.pause();
  await sandbox.resume({ cold: true });
  const secondBoot = await sandbox.sh(BOOT_ID);
  expect(secondBoot).not.toBe(firstBoot);
  expect(await sandbox.sh('test ! -e /run/ask && cat /root/notes.txt')).toBe('written before the pause');

  await sandbox.sh('echo written before the reboot > /root/notes.txt');
  await sandbox.reboot();
  expect(await sandbox.sh(BOOT_ID)).not.toBe(secondBoot);
  expect(await sandbox.sh('cat /root/notes.txt')).toBe('written before the reboot');

  await sandbox.destroy();
  await eventually(() => firecrackers(sandbox.id).length === 0);
  expect(await stack.stop()).toBe(0);
  expect(stack.processes()).toEqual([]);
  expect(cgroups().filter((name) => !cgroupsBefore.includes(name))).toEqual([]);
  expect(readFileSync('/proc/self/mountinfo', 'utf8')).not.toContain(stack.runDir);
});
