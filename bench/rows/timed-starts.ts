// One start, timed to the end of its first command, with where the time went.
import { MIB } from '../../shared/units.ts';
import type { BareVm, PlainCopy } from '../rig/plain-copy.ts';
import { watchCpu } from '../rig/processes.ts';
import { AWAY, HOME, type HostName, type Rig } from '../rig/rig.ts';
import { type Command, FIRST_COMMAND, type Sandbox } from '../rig/sandbox.ts';
import { phasesOf, type Sample, settle, timeMs } from '../samples.ts';

/** Gives a function for the calls that the whole deployment has made since. */
export async function watchTraffic({ bucket, table }: Rig): Promise<() => Promise<Sample>> {
  const [bucketBefore, tableBefore] = await Promise.all([bucket.traffic(), table.traffic()]);
  return async () => {
    const [bucketAfter, tableAfter] = await Promise.all([bucket.traffic(), table.traffic()]);
    return {
      table_calls: tableAfter.requests - tableBefore.requests,
      requests: bucketAfter.requests - bucketBefore.requests,
      fetched_mib: (bucketAfter.bytes - bucketBefore.bytes) / MIB,
    };
  };
}

/** Leaves the VM running. */
export async function startBare(copy: PlainCopy): Promise<{ vm: BareVm; sample: Sample }> {
  const startedAt = performance.now();
  const vm = await copy.restore();
  const vmm_ms = performance.now() - startedAt;
  return { vm, sample: { vmm_ms, command_ms: await timeMs(() => vm.exec(FIRST_COMMAND)) } };
}

export async function timeBare(copy: PlainCopy): Promise<Sample> {
  await settle();
  const cpuSince = watchCpu();
  const startedAt = performance.now();
  const { vm, sample } = await startBare(copy);
  const whole = { ms: performance.now() - startedAt, ...sample, ...cpuSince() };
  await vm.destroy();
  return whole;
}

/** `start` gives a sandbox that runs on `host`. */
export async function timeStart(
  rig: Rig,
  host: HostName,
  start: () => Promise<Sandbox>,
  command: Command = FIRST_COMMAND,
): Promise<{ sandbox: Sandbox; sample: Sample }> {
  await settle();
  const trafficSince = await watchTraffic(rig);
  const cpuSince = watchCpu();
  const startedAt = performance.now();
  const sandbox = await start();
  const command_ms = await timeMs(() => sandbox.exec(command));
  const ms = performance.now() - startedAt;
  const [traffic, cpu] = await Promise.all([trafficSince(), cpuSince()]);
  const storage = rig.storage[host];
  const volume = (await storage.list()).find(({ volume }) => volume.startsWith(sandbox.id))?.volume as string;
  const { misses } = await storage.stats(volume);
  return { sandbox, sample: { ms, ...phasesOf(sandbox.view.timings_ms), command_ms, ...traffic, misses, ...cpu } };
}

async function timeResume(rig: Rig, sandbox: Sandbox, host: HostName, command?: Command): Promise<Sample> {
  if (host === AWAY) await rig.emptyAwayHost(sandbox.id);
  else await warmHome(sandbox, command);
  return (await timeStart(rig, host, () => sandbox.resume(host), command)).sample;
}

/** Both hosts are on one machine, so emptying the other's page cache emptied this one's. A fork refills it. */
async function warmHome(sandbox: Sandbox, command: Command = FIRST_COMMAND): Promise<void> {
  const [fork] = (await sandbox.forks(1, { host_id: HOME })) as [Sandbox];
  await fork.exec(command);
  await fork.destroy();
}

/** Resumes the sandbox itself and pauses it again, so that its working set learns from each run. */
export async function timeCycle(rig: Rig, sandbox: Sandbox, host: HostName): Promise<Sample> {
  const sample = await timeResume(rig, sandbox, host);
  await sandbox.pause();
  return sample;
}

/** Resumes a fork, so that the source's snapshot stays as it is and learns nothing. */
export async function timeCopy(rig: Rig, source: Sandbox, host: HostName, command?: Command): Promise<Sample> {
  const copy = await source.copy();
  const sample = await timeResume(rig, copy, host, command);
  await copy.destroy();
  return sample;
}
