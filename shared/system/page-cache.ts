// What Linux's page cache can do for an open file without waiting for a disk.
import koffi from 'koffi';
import { checked, libc } from './libc.ts';

const RWF_NOWAIT = 8;
const SYNC_FILE_RANGE_WAIT_BEFORE = 1;
const POSIX_FADV_DONTNEED = 4;
/** No file reaches this far, so there is never anything to wait for. */
const FAR_PAST_THE_END = 2 ** 52;

const ioVector = koffi.pointer(koffi.struct({ base: 'void *', length: 'size_t' }));
const preadv2 = libc.func('preadv2', 'int64_t', ['int', ioVector, 'int', 'int64_t', 'int']);
const syncFileRange = libc.func('int sync_file_range(int, int64_t, int64_t, unsigned int)');
const fadvise = libc.func('int posix_fadvise(int, int64_t, int64_t, int)');

/** Fills as much of the start of `into` as is in memory, and gives that count. */
export function readCached(fd: number, position: number, into: Buffer): number {
  return Math.max(0, Number(preadv2(fd, { base: into, length: into.length }, 1, position, RWF_NOWAIT)));
}

/** Throws if any part of the file has failed to reach the disk. Each failure is told once, to this or to a sync. */
export function checkWriteBack(fd: number): void {
  checked('write-back', syncFileRange(fd, FAR_PAST_THE_END, 1, SYNC_FILE_RANGE_WAIT_BEFORE));
}

/** Makes the next reads show what the disk has. */
export function dropCleanPages(fd: number): void {
  fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}
