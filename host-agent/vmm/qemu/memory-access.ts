// Clones share one memory file, so no QEMU may hold it open for writing once it has been given a guest's state.
//
// From 8.2 on, QEMU can be told to open it read-only. Older ones always open it for writing, although they map it
// privately. The storage server lets a process do that once. The mapping outlives the descriptor, so QEMU is then made
// to close it, and has no way to get another.
import { constants } from 'node:fs';
import { lstat, readdir, readlink } from 'node:fs/promises';
import { isErrno } from '../../../shared/errors.ts';
import { FILE_FDS } from './command.ts';
import type { Qmp } from './qmp.ts';

/** Leaves QEMU without write access to its memory file, or throws. Call it before the device state is loaded. */
export async function dropWriteAccess(pid: number, qmp: Qmp): Promise<void> {
  const writable = await writableMemoryFds(pid);
  if (writable.length === 0) return;
  for (const fd of writable) {
    // No command closes a descriptor by its number. This one closes what it is given and fails, unless that is a tap.
    await qmp.execute('netdev_add', { type: 'tap', id: 'unused', fd }).catch(() => {});
  }
  if ((await writableMemoryFds(pid)).length > 0) {
    throw new Error('QEMU keeps the memory file that clones share open for writing. Use QEMU 7.2 or later.');
  }
}

async function writableMemoryFds(pid: number): Promise<string[]> {
  const folder = `/proc/${pid}/fd`;
  const memoryPath = await readlink(`${folder}/${FILE_FDS.memory}`);
  const check = async (fd: string): Promise<string[]> => {
    try {
      if ((await readlink(`${folder}/${fd}`)) !== memoryPath) return [];
      // The mode of the link shows how the file was opened.
      return (await lstat(`${folder}/${fd}`)).mode & constants.S_IWUSR ? [fd] : [];
    } catch (error) {
      // It has been closed since the folder was listed.
      if (isErrno(error, 'ENOENT')) return [];
      throw error;
    }
  };
  return (await Promise.all((await readdir(folder)).map(check))).flat();
}
