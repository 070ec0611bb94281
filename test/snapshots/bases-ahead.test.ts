import { existsSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { readJailRecord } from '../../host-agent/vmm/jail-record.ts';
import { Table } from '../../shared/aws/table.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { namesIn } from '../../shared/system/local-file.ts';
import { ownCache } from '../support/own-cache.ts';
import { eventually, SHAPE, startStack, stockedDataDir } from '../support/stack.ts';

/** The VM that the host runs, if it has one, with its CPU weight. */
async function onlyVm(dataDir) {
  const cells = join(dataDir, 'hosts', 'host-1', 'vms', 'cells');
  const records = await Promise.all((await namesIn(cells)).map((name) => readJailRecord(join(cells, name))));
  const { vm, cgroup } = records.find((record) => record?.vm) ?? {};
  const read = (file) => Number(readFileSync(join(cgroup.cpu, file), 'utf8'));
  const weight = () => (cgroup.cpu === cgroup.unified ? read('cpu.weight') : (read('cpu.shares') * 100) / 1024);
  return vm && { pid: vm.pid, weight };
}

test('a host builds a base ahead in the background, and a machine without it takes it from the bucket', async () => {
  const [first, second, dataDir] = [await ownCache(), await ownCache(), await stockedDataDir()];
  let stack;
  onTestFinished(() => stack?.remove());
  const start = async ({ cache }, bases) => {
    rmSync(join(dataDir, 'logs'), { recursive: true, force: true });
    // The default shape does not fit, so `used` is only what this test has created.
    const flags = ['--host-memory-mib', '512'];
    stack = await startStack({ dataDir, flags, env: { TORPOR_CACHE_DIR: cache, TORPOR_HOST_BASES: bases } });
  };
  const builder = () => eventually(() => onlyVm(dataDir));
  const createOnBase = async () => {
    const sandbox = await stack.create();
    expect(await sandbox.sh('echo up')).toBe('up');
    const { shared } = await getSandbox(new Table(stack.address('dynamodb'), stack.name), sandbox.id);
    await sandbox.destroy();
    return shared.find((ref) => ref.startsWith('base-'));
  };

  await start(first, SHAPE);
  const abandoned = await builder();
  expect(await stack.stop()).toBe(0);
  expect([existsSync(`/proc/${abandoned.pid}`), stack.processes()]).toEqual([false, []]);

  await start(first, SHAPE);
  const { weight } = await builder();
  await eventually(() => weight() < 100);
  const creating = createOnBase();
  await eventually(() => weight() === 100);
  const base = await creating;
  await stack.stop();

  await start(second, 'used');
  const log = () => readFileSync(join(dataDir, 'logs', 'host-1.log'), 'utf8');
  expect(JSON.parse(await eventually(() => /.*a base is ready.*/.exec(log())?.[0])).ref).toBe(base);
  expect(await createOnBase()).toBe(base);
});
