import { closeSync, fchmodSync, fstatSync, openSync, type Stats } from 'node:fs';
import { isErrno } from '../../shared/errors.ts';
import { READ_FLAGS } from './scanner.ts';

/** Some file systems, such as a mounted bucket, store no permissions, owners or times. The contents still count. */
export function ifSupported(change: () => void): void {
  try {
    change();
  } catch (error) {
    if (!isErrno(error, 'EPERM', 'ENOTSUP', 'ENOSYS')) throw error;
  }
}

/** A folder keeps its set-group-id and sticky bits, and a file loses its set-id bits. A link is never followed. */
export function setMode(path: string, mode: number): Stats {
  const fd = openSync(path, READ_FLAGS);
  try {
    const stats = fstatSync(fd);
    if ((stats.mode & 0o777) === mode) return stats;
    fchmodSync(fd, mode | (stats.isDirectory() ? stats.mode & 0o3000 : 0));
    return fstatSync(fd);
  } finally {
    closeSync(fd);
  }
}
