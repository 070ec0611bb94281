// A name that was made, moved or removed survives a crash only once its folder has been flushed.
import { constants } from 'node:fs';
import { lchown, mkdir, open, stat } from 'node:fs/promises';
import { dirname } from 'node:path';
import { ignoreErrno, isErrno } from '../shared/errors.ts';
import type { Owner } from './users.ts';

/** Flushes a folder or a regular file. */
export async function flush(path: string, access = constants.O_RDONLY): Promise<void> {
  try {
    const file = await open(path, access | constants.O_NONBLOCK | constants.O_NOCTTY);
    await file.sync().finally(() => file.close());
  } catch (error) {
    // Another process has removed it since, or its file system has nothing to flush.
    if (!isErrno(error, 'ENOENT', 'EINVAL', 'ENOTSUP', 'ENOSYS')) throw error;
  }
}

/** For `catch`: some file systems have no owners or modes. */
export const ignoreUnsupported = ignoreErrno('EPERM', 'ENOTSUP', 'ENOSYS');

/** Makes a folder and its missing parents, gives them to `owner`, and flushes their names. */
export async function makeFolders(path: string, owner: Owner | undefined): Promise<void> {
  const existing = await stat(path).catch(ignoreErrno('ENOENT'));
  if (existing?.isDirectory()) return;
  await makeFolders(dirname(path), owner);
  try {
    await mkdir(path);
    if (owner) await lchown(path, owner.uid, owner.gid).catch(ignoreUnsupported);
  } catch (error) {
    // Another call may have made it meanwhile, or the path ends in `..`.
    if (!isErrno(error, 'EEXIST') || !(await stat(path)).isDirectory()) throw error;
  }
  await flush(dirname(path));
}
