import { readSync, writeSync } from 'node:fs';
import { type FileHandle, open } from 'node:fs/promises';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { mapLimit } from '../../shared/async.ts';
import { isErrno } from '../../shared/errors.ts';
import { checked, libc } from '../../shared/system/libc.ts';
import { type ByteRange, KIB, MIB } from '../../shared/units.ts';

const SEEK_DATA = 3;
const SEEK_HOLE = 4;

/** Up to this size, handing a copy to another thread costs more than doing it. */
const SMALL_COPY_BYTES = 128 * KIB;
const LARGE_COPY_BYTES = 2 * MIB;
/** Half of Node's I/O threads, so that other work still gets some. */
const COPY_LANES = 2;
/** The longest that a run of small system calls holds the event loop. */
const TURN_MS = 4;

const lseek = libc.func('int64_t lseek(int fd, int64_t offset, int whence)');

/** Makes a file of zeros that takes no space, and that only `uid` and root may open. */
export async function createOwnedFile(path: string, uid: number, bytes: number): Promise<void> {
  const file = await open(path, 'wx', 0o600);
  try {
    await Promise.all([file.truncate(bytes), file.chown(uid, uid)]);
  } finally {
    await file.close();
  }
}

/** Calls `step` until it gives `false`, and lets the event loop turn in between. */
async function inTurns(step: () => boolean): Promise<void> {
  let turnEndsAt = performance.now() + TURN_MS;
  while (step()) {
    if (performance.now() < turnEndsAt) continue;
    await nextTurn();
    turnEndsAt = performance.now() + TURN_MS;
  }
}

/** The offset of the first byte at or after `from` that is not in a hole, if there is one. */
export function nextData(fd: number, from: number): number | undefined {
  try {
    return checked('lseek', Number(lseek(fd, from, SEEK_DATA)));
  } catch (error) {
    if (isErrno(error, 'ENXIO')) return undefined;
    throw error;
  }
}

/** The parts of a local file that are not holes, in whole blocks of its file system. */
export async function dataRanges(path: string): Promise<ByteRange[]> {
  const file = await open(path, 'r');
  const ranges: ByteRange[] = [];
  try {
    await inTurns(() => {
      const start = nextData(file.fd, ranges.at(-1)?.[1] ?? 0);
      if (start !== undefined) ranges.push([start, checked('lseek', Number(lseek(file.fd, start, SEEK_HOLE)))]);
      return start !== undefined;
    });
  } finally {
    await file.close();
  }
  return ranges;
}

/** Copies each range from `sourceOffset` further on in the source to its own place in the target. Both are local. */
export async function copyRanges(
  sourcePath: string,
  sourceOffset: number,
  target: FileHandle,
  ranges: ByteRange[],
): Promise<void> {
  const small: ByteRange[] = [];
  const large: ByteRange[] = [];
  for (const [start, end] of ranges) {
    for (let at = start; at < end; at += LARGE_COPY_BYTES) {
      (end - at <= SMALL_COPY_BYTES ? small : large).push([at, Math.min(end, at + LARGE_COPY_BYTES)]);
    }
  }
  const expectWhole = (bytesRead: number, [start, end]: ByteRange): void => {
    if (bytesRead !== end - start) throw new Error(`${sourcePath} ended while it was being copied.`);
  };
  const source = await open(sourcePath, 'r');
  try {
    const smallBuffer = Buffer.allocUnsafe(SMALL_COPY_BYTES);
    let next = 0;
    await inTurns(() => {
      const range = small[next++];
      if (!range) return false;
      const [start, end] = range;
      expectWhole(readSync(source.fd, smallBuffer, 0, end - start, sourceOffset + start), range);
      for (let at = start; at < end; ) at += writeSync(target.fd, smallBuffer, at - start, end - at, at);
      return true;
    });
    const buffers: Buffer[] = [];
    await mapLimit(large, COPY_LANES, async (range) => {
      const [start, end] = range;
      const buffer = buffers.pop() ?? Buffer.allocUnsafe(LARGE_COPY_BYTES);
      expectWhole((await source.read(buffer, 0, end - start, sourceOffset + start)).bytesRead, range);
      for (let at = start; at < end; ) at += (await target.write(buffer, at - start, end - at, at)).bytesWritten;
      buffers.push(buffer);
    });
  } finally {
    await source.close();
  }
}
