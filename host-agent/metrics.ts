import { mapLimit } from '../shared/async.ts';
import { log } from '../shared/log.ts';
import { recordSample } from '../shared/store/samples.ts';
import type { Host } from './host.ts';
import type { HostedSandbox } from './sandbox/hosted-sandbox.ts';
import type { Vm } from './vmm/driver.ts';

const AT_ONCE = 8;

const lastReading = new WeakMap<Vm, { at: number; cpuUsec: number }>();

async function sample(host: Host, hosted: HostedSandbox): Promise<void> {
  const { id, run, vcpu } = hosted.ownership.item;
  const vm = hosted.machine?.vm;
  if (!run || !vm || !hosted.alive) return;
  const { cpuUsec, memoryBytes } = await vm.usage();
  const at = Date.now();
  const before = lastReading.get(vm) ?? { at: run.started_at, cpuUsec: 0 };
  lastReading.set(vm, { at, cpuUsec });
  // The cgroup also counts the VMM's own threads, and its start.
  const millicores = Math.min((cpuUsec - before.cpuUsec) / Math.max(1, at - before.at), vcpu * 1000);
  await recordSample(host.table, id, { at, memory_bytes: memoryBytes, cpu_millicores: Math.round(millicores) });
}

/** Stores one reading for each running guest. It reads cgroups only, so no guest notices. */
export async function sampleMetrics(host: Host, allHosted: HostedSandbox[]): Promise<void> {
  await mapLimit(allHosted, AT_ONCE, (hosted) =>
    sample(host, hosted).catch((error: unknown) => {
      // A VM that went away while it was read has nothing to report.
      if (hosted.alive) log.warn('could not sample a sandbox', { sandbox_id: hosted.ownership.item.id, error });
    }),
  );
}
