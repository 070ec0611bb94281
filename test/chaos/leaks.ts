// With every sandbox destroyed, a host holds nothing but its spare cells. Once it has stopped, it holds nothing.
import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { poll } from '../../shared/async.ts';
import { ABANDONED_AFTER_MS } from '../../shared/limits.ts';
import { getHost } from '../../shared/store/hosts.ts';
import { scaled } from '../../shared/timeouts.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { HostMachine } from '../support/faults/host.ts';
import { linkOf, openFilesOf } from '../support/proc.ts';
import type { Trial } from './trial.ts';

const SPARE_CELLS = 2;
/** A host that was away drops its stale copies at its next review. */
const TIDY_MS = scaled(MINUTE_MS);

/** The network namespaces that only the agent's descriptors keep alive. They have no names to look for. */
function strayNamespaces(host: HostMachine): string[] {
  const { pid } = host.agent;
  const inUse = [pid, ...host.cgroups().flatMap(HostMachine.pidsIn)].map((user) => linkOf(`/proc/${user}/ns/net`));
  const open = openFilesOf(pid);
  return open.filter((link) => link === '/dev/net/tun' || (link.startsWith('net:') && !inUse.includes(link)));
}

function heldWhileUp(host: HostMachine): string[] {
  const volumes = join(host.dataDir, 'storage', 'volumes');
  const cells = host.cgroups().map(({ paths }) => paths.unified);
  return [
    ...host.guests().map(({ name }) => `the VMM of ${name}`),
    ...(existsSync(volumes) ? readdirSync(volumes) : []).map((name) => `the volume ${name}`),
    ...(cells.length > SPARE_CELLS ? [`the cgroups ${cells.join(', ')}`] : []),
    ...strayNamespaces(host).map((link) => `a descriptor of ${link}`),
  ];
}

function heldWhileDown(host: HostMachine): string[] {
  return [
    ...host.processes().map(({ pid, command }) => `the process ${pid}, ${command}`),
    ...host.mounts().map((path) => `the mount ${path}`),
    ...host.cgroups().map(({ paths }) => `the cgroup ${paths.unified}`),
  ];
}

/** A host gives back the room of a request that died only after minutes. This spares the wait. */
async function ageReservations({ cluster: { table } }: Trial, hostId: string): Promise<void> {
  const host = await getHost(table, hostId);
  for (const [id, { at }] of Object.entries(host.reservations)) {
    await table.update(host, 'SET #reservations.#id.#at = :at', {
      condition: 'attribute_exists(#reservations.#id)',
      names: { '#id': id },
      values: { ':at': at - ABANDONED_AFTER_MS },
    });
  }
}

/** It stops the host's agent. */
export async function checkLeaks(trial: Trial, host: HostMachine): Promise<void> {
  const expectNone = async (held: (host: HostMachine) => string[]): Promise<void> => {
    await poll(() => held(host).length === 0 || undefined, { timeoutMs: TIDY_MS, intervalMs: 100 });
    for (const thing of held(host)) trial.find('leak', `${host.id} still has ${thing}.`);
  };
  await expectNone(heldWhileUp);
  await ageReservations(trial, host.id);
  // It reviews its reservations as it stops.
  const code = await host.agent.stop();
  if (code !== 0) trial.find('stuck', `The agent of ${host.id} did not stop cleanly: exit code ${code}.`);
  await expectNone(heldWhileDown);
  const { reservations, free_mib, total_mib } = await getHost(trial.cluster.table, host.id);
  if (free_mib !== total_mib || Object.keys(reservations).length > 0) {
    trial.find(
      'leak',
      `${host.id} has ${free_mib} of ${total_mib} MiB free, and keeps ${JSON.stringify(reservations)}.`,
    );
  }
}
