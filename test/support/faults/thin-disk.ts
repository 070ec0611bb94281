import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { expect } from 'vitest';
import { run } from '../../../host-agent/system/run.ts';

/** A thinly provisioned device, whose file system believes that it has twice the room that its pool has. */
export async function mountThinDisk(dir, poolMib) {
  const pool = `${dir}-pool`;
  const [image, ballast] = [join(pool, 'image'), join(pool, 'ballast')];
  for (const folder of [pool, dir]) await mkdir(folder, { recursive: true });
  await run('mount', ['-t', 'tmpfs', '-o', `size=${poolMib}m`, 'tmpfs', pool]);
  await run('mkfs.ext4', ['-q', '-b', '4096', '-N', `${8 * poolMib}`, '-O', '^has_journal', image, `${2 * poolMib}M`]);
  // With `dioread_lock`, what was lost reads as zeros on every kernel. Without it, some give an error.
  await run('mount', ['-o', 'loop,errors=continue,dioread_lock', image, dir]);
  return {
    dir,
    async exhaust(spareMib = 0) {
      await run('sync', ['--file-system', dir]);
      await expect(run('dd', ['if=/dev/zero', `of=${ballast}`, 'bs=1M', `count=${poolMib}`])).rejects.toThrow('space');
      await run('truncate', [`--size=-${spareMib}M`, ballast]);
    },
    /** What the kernel does by itself, in time: it tells no open file's owner, and keeps the pages for now. */
    async writeBack() {
      await expect(run('sync', ['--file-system', dir])).rejects.toThrow();
      await rm(ballast);
    },
    async dropPages() {
      const drop = ['dd', 'if={}', 'iflag=nocache', 'count=0', 'status=none'];
      await run('find', [dir, '-type', 'f', '-exec', ...drop, ';']);
    },
    unmount: () => run('umount', ['--lazy', dir, pool]),
  };
}
