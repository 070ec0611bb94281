import { readdirSync, readlinkSync } from 'node:fs';

/** Empty if the link went away, as those under `/proc` do at any moment. */
export function linkOf(path: string): string {
  try {
    return readlinkSync(path);
  } catch {
    return '';
  }
}

/** What a process's descriptors lead to. */
export function openFilesOf(pid: number | string): string[] {
  return readdirSync(`/proc/${pid}/fd`)
    .map((fd) => linkOf(`/proc/${pid}/fd/${fd}`))
    .filter(Boolean);
}
