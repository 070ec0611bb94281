import { closeSync, constants, existsSync, fsync, mkdirSync, openSync, realpathSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, isAbsolute } from 'node:path';
import { isErrno } from '../../shared/errors.ts';

/** For more paths than this, one flush of the whole file system is quicker. */
export const FLUSHES_MAX = 64;

/** Waits until the file system that holds `folder` has written everything to disk. */
export type FlushAll = (folder: string) => Promise<void>;

/** Loaded late, to keep it out of a peer's start. */
export function childProcesses(): typeof import('node:child_process') {
  return createRequire('/')('node:child_process');
}

const SYSTEM_FOLDERS = ['/usr/local/bin', '/opt/homebrew/bin', '/usr/bin', '/bin'];

/**
 * The `PATH` for the programs that a sync runs. A sandbox can write to the synced folder, and npm, for one, puts a folder
 * of the project first on the user's `PATH`.
 */
export function pathOutside(folder: string): string {
  const real = (path: string): string => (existsSync(path) ? realpathSync(path) : path);
  const isOutside = (entry: string): boolean => isAbsolute(entry) && !`${real(entry)}/`.startsWith(`${real(folder)}/`);
  return [...SYSTEM_FOLDERS, ...(process.env.PATH ?? '').split(':').filter(isOutside)].join(':');
}

export const flushFileSystem: FlushAll = (folder) => {
  const args = process.platform === 'linux' ? ['-f', folder] : [];
  return new Promise((resolve, reject) => {
    childProcesses().execFile('sync', args, { env: { PATH: pathOutside(folder) } }, (error) =>
      error ? reject(error) : resolve(),
    );
  });
};

/** Flushes one file or folder. It is not a failure if the file system has no way to flush it. */
export function flushPath(path: string): Promise<void> {
  return new Promise((resolve, reject) => {
    const fd = openSync(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
    fsync(fd, (error) => {
      closeSync(fd);
      if (error && !isErrno(error, 'EINVAL', 'ENOTSUP', 'ENOSYS')) reject(error);
      else resolve();
    });
  });
}

/** Makes a folder and its missing parents, and flushes their names. It gives those that it made. */
export async function makeFolders(path: string): Promise<string[]> {
  const first = mkdirSync(path, { recursive: true });
  const made: string[] = [];
  for (let at = path; first !== undefined && at.length >= first.length; at = dirname(at)) made.push(at);
  await Promise.all(made.map((folder) => flushPath(realpathSync(dirname(folder)))));
  return made;
}
