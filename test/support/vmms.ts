import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { findCgroupParents } from '../../host-agent/system/cgroup.ts';
import { openFilesOf } from './proc.ts';

/** The process ids of a stack's VMMs, or of one host's. */
export function vmmsOf(stack, host = '') {
  const folder = join(stack.runDir, host, '/');
  return readdirSync('/proc')
    .filter((pid) => {
      try {
        return (
          readFileSync(`/proc/${pid}/comm`, 'utf8').startsWith('qemu') &&
          openFilesOf(pid).some((file) => file.startsWith(folder))
        );
      } catch {
        return false;
      }
    })
    .map(Number);
}

export const cgroupOf = (pid) => /^0::(.*)$/m.exec(readFileSync(`/proc/${pid}/cgroup`, 'utf8'))[1];

export const isFrozen = (pid) =>
  readFileSync(join(findCgroupParents().unified, cgroupOf(pid), 'cgroup.freeze'), 'utf8').trim() === '1';

/** Runs `during` while a process is stopped. */
export async function whileStopped(pid, during) {
  process.kill(pid, 'SIGSTOP');
  try {
    return await during();
  } finally {
    process.kill(pid, 'SIGCONT');
  }
}
