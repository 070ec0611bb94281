// Metrics come from what hosts have stored. No host or guest is asked, so reading them wakes nothing.
import type { Table } from '../../../shared/aws/table.ts';
import { lastHourOf, latestSample, SAMPLE_EVERY_MS, type Sample } from '../../../shared/store/samples.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { timestamp } from '../../../shared/time.ts';
import { MIB, SECOND_MS } from '../../../shared/units.ts';
import type { Allocation, Reading, SandboxMetrics, SandboxSeries } from '../../../shared/wire/usage.ts';

function allocationOf({ id, mem_mib, vcpu, cpu_quota_pct }: SandboxItem): Allocation {
  const cores = cpu_quota_pct ? cpu_quota_pct / 100 : vcpu;
  return { sandbox_id: id, memory_limit_bytes: mem_mib * MIB, cpu_cores_allocated: cores };
}

/** The host measures the whole VMM, which can be a little more than its guest was given. */
function readingOf(sample: Sample, { memory_limit_bytes, cpu_cores_allocated }: Allocation): Reading {
  const percent = (part: number, whole: number): number => Math.round((part / whole) * 1000) / 10;
  const memory_bytes = Math.min(sample.memory_bytes, memory_limit_bytes);
  const cpu_cores_used = Math.min(sample.cpu_millicores / 1000, cpu_cores_allocated);
  return {
    memory_bytes,
    memory_pct: percent(memory_bytes, memory_limit_bytes),
    cpu_cores_used,
    cpu_pct: percent(cpu_cores_used, cpu_cores_allocated),
  };
}

export async function sandboxMetrics(
  table: Table,
  item: SandboxItem,
  now: number = Date.now(),
): Promise<SandboxMetrics> {
  const latest = item.run && (await latestSample(table, item.id, item.run.started_at, now));
  const sample = latest ?? { at: item.run?.started_at ?? now, memory_bytes: 0, cpu_millicores: 0 };
  const allocation = allocationOf(item);
  return { ...allocation, ...readingOf(sample, allocation), as_of: timestamp(sample.at) };
}

export async function sandboxSeries(table: Table, item: SandboxItem, now: number = Date.now()): Promise<SandboxSeries> {
  const allocation = allocationOf(item);
  const samples = await lastHourOf(table, item.id, now);
  return {
    ...allocation,
    interval_seconds: SAMPLE_EVERY_MS / SECOND_MS,
    samples: samples.map((sample) => ({ ts: timestamp(sample.at), ...readingOf(sample, allocation) })),
  };
}
