// Files that the guest's processes have open for writing, as /proc shows them.
import { constants, lstatSync, readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { flush } from './durable.ts';

export interface OpenFile {
  /** The link in /proc that leads to the file. */
  link: string;
  target: string;
}

/** Files in /proc and /sys can vanish while they are read. */
export function tryRead<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

export function descriptorsOf(pid: number | string): (OpenFile & { fd: string })[] {
  return (tryRead(() => readdirSync(`/proc/${pid}/fd`)) ?? []).map((fd) => {
    const link = `/proc/${pid}/fd/${fd}`;
    return { fd, link, target: tryRead(() => readlinkSync(link)) ?? '' };
  });
}

/** A shared mapping goes on writing to its file after the descriptor is closed. */
function sharedMappingsOf(pid: string): OpenFile[] {
  const maps = tryRead(() => readFileSync(`/proc/${pid}/maps`, 'utf8')) ?? '';
  return [...maps.matchAll(/^0*(\w+)-0*(\w+) ...s \S+ \S+ \d+ +(\/.*)$/gm)].map(([, start, end, target = '']) => ({
    link: `/proc/${pid}/map_files/${start}-${end}`,
    target,
  }));
}

/** One entry for each file below any of the folders. */
export function filesOpenForWriting(folders: string[]): OpenFile[] {
  const found = new Map<string, OpenFile>();
  for (const pid of readdirSync('/proc').filter((name) => /^\d+$/.test(name))) {
    for (const file of [...descriptorsOf(pid), ...sharedMappingsOf(pid)]) {
      if (!folders.some((folder) => file.target.startsWith(`${folder}/`))) continue;
      if ((tryRead(() => lstatSync(file.link).mode) ?? 0) & constants.S_IWUSR) found.set(file.target, file);
    }
  }
  return [...found.values()];
}

/** Has each file's present contents stored, and leaves it open for its writer. */
export async function syncFiles(files: OpenFile[]): Promise<void> {
  for (const { link } of files) {
    // Either its writer has closed it, which stores it, or the host's proxy has seen the upload fail and reports it.
    await flush(link, constants.O_WRONLY).catch(() => {});
  }
}
