import { randomBytes } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { findCgroupParents } from '../../host-agent/system/cgroup.ts';
import type { HostPaths } from '../../host-agent/vmm/jail-pool.ts';

/** Folders for one host agent. The name of the data folder would trip a shell, QEMU's options or an fstab. */
export async function hostPaths() {
  const root = await mkdtemp(join(tmpdir(), 'torpor-vmm-'));
  return {
    root,
    hostKey: randomBytes(4).toString('hex'),
    stateDir: join(root, `Zoë's "data", $HOME \\040 ${'long'.repeat(30)}`),
    runDir: join(root, 'run'),
    remove: () => rm(root, { recursive: true, force: true }),
  };
}

/** The cgroups and folders that a host agent has on this machine. */
export function belongings({ hostKey, stateDir, runDir }: HostPaths) {
  const entries = (dir: string) => readdirSync(dir).map((name) => join(dir, name));
  const cgroups = [...new Set(Object.values(findCgroupParents()))].flatMap(entries);
  return [...cgroups.filter((path) => path.includes(hostKey)), ...entries(join(stateDir, 'cells')), ...entries(runDir)];
}

/** The processes and descriptors that keep a network namespace alive, named as `/proc/PID/ns/net` links are. */
export function holdersOf(namespace: string) {
  const processes = readdirSync('/proc').filter((name) => /^\d+$/.test(name));
  const links = [
    ...processes.map((pid) => `/proc/${pid}/ns/net`),
    ...readdirSync('/proc/self/fd').map((fd) => `/proc/self/fd/${fd}`),
  ];
  return links.filter((link) => {
    try {
      return readlinkSync(link) === namespace;
    } catch {
      return false;
    }
  });
}

export function statusOf(pid: number | string): Record<string, string> {
  const lines = readFileSync(`/proc/${pid}/status`, 'utf8').trim().split('\n');
  return Object.fromEntries(lines.map((line) => line.split(':').map((part) => part.trim())));
}

/** The first of these files that one of the process's cgroups has, so that a test reads v1 and v2 alike. */
export function cgroupValue(pid: number, controller: 'cpu' | 'memory' | 'pids', ...files: string[]) {
  const name = /^0::.*\/(.+)$/m.exec(readFileSync(`/proc/${pid}/cgroup`, 'utf8'))[1];
  const paths = files.map((file) => join(findCgroupParents()[controller], name, file));
  return readFileSync(paths.find(existsSync), 'utf8').trim();
}
