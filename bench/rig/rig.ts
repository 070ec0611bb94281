import { readFileSync } from 'node:fs';
import { chmod, chown, mkdir, rm, writeFile } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { EDGE_UID } from '../../cli/serve/serve.ts';
import { lockDataFolder, runDirOf } from '../../cli/up/data-folder.ts';
import { BASES_SETTING } from '../../host-agent/bases/ahead.ts';
import { openStorage, type StorageClient } from '../../host-agent/storage/client.ts';
import { run } from '../../host-agent/system/run.ts';
import type { Vmm } from '../../host-agent/vmm/driver.ts';
import { openVmm } from '../../host-agent/vmm/open.ts';
import { Transport } from '../../sdk/transport.ts';
import { Table } from '../../shared/aws/table.ts';
import { WakeQueue, wakeQueueName } from '../../shared/aws/wake-queue.ts';
import { ENDPOINT_SETTINGS } from '../../shared/config.ts';
import { lineageOf } from '../../shared/snapshots/ref.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { Waker } from '../../shared/store/waker.ts';
import type { Undo } from '../../shared/undo.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { vmmChoiceSetting } from '../../shared/vmm-choices.ts';
import { forgetOtherDeployments, startControlPlane, startHost } from './deployment.ts';
import { type FarBucket, startFarBucket } from './far-bucket.ts';
import { type FarService, startFarService } from './far-service.ts';
import { startOutside } from './outside.ts';
import { SHAPE } from './sandbox.ts';

/** Loads are written here, and its cache is left alone. */
export const HOME = 'host-1';
/** Emptied before each cross-host run. */
export const AWAY = 'host-2';
export type HostName = typeof HOME | typeof AWAY;
const NAME = 'torpor-bench';

/** Two hosts and a control plane on far services, and a VMM of the benchmark's own for the baselines. */
export interface Rig {
  api: Transport;
  apiKey: string;
  /** Of the table and the bucket. */
  name: string;
  table: FarService;
  bucket: FarBucket;
  vmm: Vmm;
  agentPids: Record<HostName, number>;
  storage: Record<HostName, StorageClient>;
  /** Scratch folders: one beside the hosts' data, and one in memory. Guests can fetch the files at the top of the first. */
  diskDir: string;
  memoryDir: string;
  item(id: string): Promise<SandboxItem>;
  /** Leaves the away host with only its own copies of the image and the base on its disk, and the page cache empty. */
  emptyAwayHost(sandboxId: string): Promise<void>;
}

export async function dropPageCache(): Promise<void> {
  await run('sync', [], { timeoutMs: 5 * MINUTE_MS });
  await writeFile('/proc/sys/vm/drop_caches', '3');
}

/** For sockets and mount points. The API's user may enter it. */
async function makeRunDir(runDir: string, undo: Undo): Promise<void> {
  await mkdir(runDir, { recursive: true });
  await Promise.all([chmod(dirname(runDir), 0o755), chmod(runDir, 0o750), chown(runDir, 0, EDGE_UID)]);
  // A run that was killed has left these.
  for (const kind of ['dynamodb', 'sqs']) await rm(join(runDir, `far-${kind}.sock`), { force: true });
  undo.add(() => readFileSync('/proc/mounts', 'utf8').includes(runDir) || rm(runDir, { recursive: true, force: true }));
}

async function openBareVmm(stateDir: string, runDir: string, undo: Undo): Promise<Vmm> {
  const options = { choice: vmmChoiceSetting(), hostKey: `${basename(dirname(runDir))}-bare`, stateDir, runDir };
  const vmm = await openVmm(options);
  undo.add(async () => {
    await vmm.close();
    // Closing leaves the VMs of an unfinished row running, and only another VMM adopts them.
    const heir = await openVmm(options);
    for (const vm of await heir.adopt()) await vm.destroy();
    await heir.close();
  });
  return vmm;
}

/** With `keep`, the hosts' data and the services' stay for the next run in the same `dir`. */
export async function startRig(dir: string, keep: boolean, undo: Undo): Promise<Rig> {
  lockDataFolder(dir);
  const runDir = runDirOf(dir);
  // The services keep their data in memory, because real ones share neither a host's disk nor its page cache.
  const sharedMemory = join('/dev/shm', `torpor-bench-${basename(runDir)}`);
  const [diskDir, memoryDir, logDir] = [join(dir, 'plain'), join(sharedMemory, 'plain'), join(dir, 'logs')];
  const remove = (folder: string): Promise<void> => rm(folder, { recursive: true, force: true });
  for (const folder of keep ? [diskDir, memoryDir] : [dir, sharedMemory]) undo.add(() => remove(folder));
  await Promise.all([diskDir, memoryDir].map(remove));
  for (const folder of [diskDir, memoryDir, logDir]) await mkdir(folder, { recursive: true, mode: 0o700 });
  await makeRunDir(runDir, undo);

  forgetOtherDeployments();
  const bucket = await startFarBucket(join(sharedMemory, 'minio'), undo);
  const table = await startFarService('dynamodb', { dataDir: sharedMemory, runDir, logDir }, undo);
  const queues = await startFarService('sqs', { dataDir: sharedMemory, runDir, logDir }, undo);
  const env = {
    ...(await startOutside(diskDir, undo)),
    ...{ TORPOR_TABLE: NAME, TORPOR_BUCKET: NAME, TORPOR_QUEUE_PREFIX: NAME },
    [ENDPOINT_SETTINGS.dynamodb]: table.far.endpoint,
    [ENDPOINT_SETTINGS.sqs]: queues.far.endpoint,
    [ENDPOINT_SETTINGS.s3]: bucket.far.endpoint,
  };
  const deployment = { dir, runDir, env };
  const ready = await startControlPlane(deployment, undo);
  await bucket.allowUnsignedReads(NAME);

  const joinHost = async (id: HostName): Promise<{ pid: number; storage: StorageClient }> => {
    const host = await startHost({ ...deployment, env: { ...env, [BASES_SETTING]: SHAPE.id } }, id, undo);
    const folders = { dir: join(host.dataDir, 'storage'), runDir: host.runDir, seedDirs: [] };
    const storage = await openStorage({ ...folders, bucket: { address: bucket.far, name: NAME } });
    undo.add(() => storage.close());
    return { pid: host.pid, storage };
  };
  const [home, away] = [await joinHost(HOME), await joinHost(AWAY)];

  // Rows write to the table too, and wake the workers as any part does.
  const waker = new Waker(new WakeQueue(queues.near, wakeQueueName(NAME)));
  undo.add(() => waker.stop());
  const nearTable = new Table(table.near, NAME);
  const item = async (id: string): Promise<SandboxItem> => (await getSandbox(nearTable, id)) as SandboxItem;
  return {
    api: new Transport(ready),
    apiKey: ready.apiKey,
    name: NAME,
    table,
    bucket,
    vmm: await openBareVmm(join(dir, 'bare'), join(runDir, 'bare'), undo),
    agentPids: { [HOME]: home.pid, [AWAY]: away.pid },
    storage: { [HOME]: home.storage, [AWAY]: away.storage },
    diskDir,
    memoryDir,
    item,
    async emptyAwayHost(sandboxId) {
      const { storage } = away;
      const { shared } = await item(sandboxId);
      for (const lineage of [...(await storage.cachedLineages()), ...shared.map(lineageOf)])
        await storage.evict(lineage);
      const left = await storage.cachedLineages();
      if (left.length > 0) throw new Error(`${AWAY} still has bytes of ${left.join(', ')}.`);
      await dropPageCache();
    },
  };
}
