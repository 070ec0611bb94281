import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdir, readFile, rm, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { createInterface } from 'node:readline';
import { runDirOf } from '../../cli/up/data-folder.ts';
import { socketPath } from '../../cli/up/embedded.ts';
import { openStorage, type StorageClient } from '../../host-agent/storage/client.ts';
import { run } from '../../host-agent/system/run.ts';
import type { Vmm } from '../../host-agent/vmm/driver.ts';
import { openVmm } from '../../host-agent/vmm/open.ts';
import { Transport } from '../../sdk/transport.ts';
import type { ServiceAddress } from '../../shared/aws/clients.ts';
import { Table } from '../../shared/aws/table.ts';
import { programPath } from '../../shared/programs.ts';
import { lineageOf } from '../../shared/snapshots/ref.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import type { Undo } from '../../shared/undo.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { vmmChoiceSetting } from '../../shared/vmm-choices.ts';
import { type FarBucket, startFarBucket, stopChild } from './far-bucket.ts';

/** Loads are written here, and its cache is left alone. */
export const HOME = 'host-1';
/** Emptied before each cross-host run. */
export const AWAY = 'host-2';
/** Guests take only what they touch, so the fleet may promise more than the machine has. */
const HOST_MEMORY_MIB = 64 * 1024;

/** A two-host stack on a far bucket, and a VMM of the benchmark's own for the baselines. */
export interface Rig {
  api: Transport;
  apiKey: string;
  /** Of the table and the bucket. */
  name: string;
  address(service: 'dynamodb'): ServiceAddress;
  bucket: FarBucket;
  vmm: Vmm;
  agentPids: Record<string, number>;
  storage: Record<typeof HOME | typeof AWAY, StorageClient>;
  /** Scratch folders: one beside the hosts' data, and one in memory. */
  diskDir: string;
  memoryDir: string;
  item(id: string): Promise<SandboxItem>;
  /** Leaves the away host with the base image on its disk and nothing else, and the page cache empty. */
  emptyAwayHost(sandboxId: string): Promise<void>;
}

export async function dropPageCache(): Promise<void> {
  await run('sync', [], { timeoutMs: 5 * MINUTE_MS });
  await writeFile('/proc/sys/vm/drop_caches', '3');
}

async function startTorpor(
  dataDir: string,
  s3: ServiceAddress,
  undo: Undo,
): Promise<{ url: string; apiKey: string; hosts: { id: string; pid: number }[] }> {
  const flags = ['--json', '--port', '0', '--hosts', '2', '--host-memory-mib', `${HOST_MEMORY_MIB}`];
  const outside = ['TORPOR_DYNAMODB_ENDPOINT', 'TORPOR_SQS_ENDPOINT', 'TORPOR_TABLE', 'TORPOR_BUCKET'];
  const inherited = Object.entries(process.env).filter(([name]) => !outside.includes(name));
  const child = spawn(process.execPath, [programPath('torpor'), 'up', '--data-dir', dataDir, ...flags], {
    env: { ...Object.fromEntries(inherited), TORPOR_S3_ENDPOINT: s3.endpoint, TORPOR_EGRESS_NAMESPACE: 'none' },
    stdio: ['ignore', 'pipe', 'inherit'],
    detached: true,
  });
  undo.add(() => stopChild(child));
  const [line] = await Promise.race([once(createInterface(child.stdout), 'line'), once(child, 'exit')]);
  if (typeof line !== 'string') throw new Error('Torpor did not start.');
  return JSON.parse(line);
}

/** With `keep`, the stack's data and its bucket stay for the next run in the same `dir`. */
export async function startRig(dir: string, keep: boolean, undo: Undo): Promise<Rig> {
  const dataDir = join(dir, 'stack');
  await mkdir(dataDir, { recursive: true, mode: 0o700 });
  const runDir = runDirOf(dataDir);
  // The bucket is in memory because a real one does not slow down when a host drops its page cache.
  const sharedMemory = join('/dev/shm', `torpor-bench-${basename(runDir)}`);
  const [diskDir, memoryDir, vmmRunDir] = [join(dir, 'plain'), join(sharedMemory, 'plain'), `${runDir}-bare`];
  const scratch = [diskDir, memoryDir, vmmRunDir];
  for (const folder of keep ? scratch : [dir, sharedMemory, vmmRunDir]) {
    undo.add(() => rm(folder, { recursive: true, force: true }));
  }
  await mkdir(sharedMemory, { recursive: true, mode: 0o700 });

  const bucket = await startFarBucket(join(sharedMemory, 'minio'), undo);
  const ready = await startTorpor(dataDir, bucket.far, undo);
  const { name } = JSON.parse(await readFile(join(dataDir, 'torpor.json'), 'utf8'));
  const address = (service: 'dynamodb'): ServiceAddress => ({
    region: 'us-east-1',
    endpoint: `unix:${socketPath(runDir, service)}`,
  });
  await bucket.allowUnsignedReads(name);
  const table = new Table(address('dynamodb'), name);

  const storageOf = async (host: string): Promise<StorageClient> => {
    const folders = { dir: join(dataDir, 'hosts', host, 'storage'), runDir: join(runDir, host), seedDirs: [] };
    const client = await openStorage({ ...folders, bucket: { address: bucket.far, name } });
    undo.add(() => client.close());
    return client;
  };
  const storage = { [HOME]: await storageOf(HOME), [AWAY]: await storageOf(AWAY) };
  for (const folder of scratch) await mkdir(folder, { recursive: true, mode: 0o700 });
  const choice = vmmChoiceSetting();
  const bare = { choice, hostKey: basename(vmmRunDir), stateDir: join(dir, 'bare'), runDir: vmmRunDir };
  const vmm = await openVmm(bare);
  undo.add(async () => {
    await vmm.close();
    // Closing leaves the VMs of an unfinished row running, and only another VMM adopts them.
    const heir = await openVmm(bare);
    for (const vm of await heir.adopt()) await vm.destroy();
    await heir.close();
  });

  const item = async (id: string): Promise<SandboxItem> => (await getSandbox(table, id)) as SandboxItem;
  return {
    api: new Transport(ready),
    apiKey: ready.apiKey,
    name,
    address,
    bucket,
    vmm,
    agentPids: Object.fromEntries(ready.hosts.map(({ id, pid }) => [id, pid])),
    storage,
    diskDir,
    memoryDir,
    item,
    async emptyAwayHost(sandboxId) {
      const away = storage[AWAY];
      const { shared } = await item(sandboxId);
      for (const lineage of [...(await away.cachedLineages()), ...shared.map(lineageOf)]) await away.evict(lineage);
      const left = await away.cachedLineages();
      if (left.length > 0) throw new Error(`${AWAY} still has bytes of ${left.join(', ')}.`);
      await dropPageCache();
    },
  };
}
