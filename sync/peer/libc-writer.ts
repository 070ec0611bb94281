// Writes small files through the C library. Without a compiler, the checks and objects of Node's own five calls for a
// file cost more than the kernel's work does. The numbers below are those of Linux on x86-64, which every guest is.
import { constants } from 'node:fs';
import { SECOND_MS } from '../../shared/units.ts';
import type { QuickWrite, QuickWriter } from '../folder/staging-area.ts';

export type Koffi = Pick<typeof import('koffi').default, 'address' | 'load'>;

const O_CLOEXEC = 0o2000000;
const CREATE_FLAGS = constants.O_WRONLY | constants.O_CREAT | constants.O_EXCL | O_CLOEXEC;
const HIGH_WORD = 2 ** 32;
const [NANOSECONDS_A_SECOND, NANOSECONDS_A_MS, NANOSECONDS_A_MICROSECOND] = [1e9, 1e6, 1e3];

/** Places in a `struct stat`, in words of 32 bits. The two `struct timespec` that `futimens` takes follow it. */
const [INODE_LOW, INODE_HIGH, MODE, SIZE] = [2, 3, 6, 12] as const;
const [MODIFIED_S, MODIFIED_NS, CHANGED_S, CHANGED_NS] = [22, 24, 26, 28] as const;
const [NEW_ACCESSED_S, NEW_ACCESSED_NS, NEW_MODIFIED_S, NEW_MODIFIED_NS] = [36, 38, 40, 42] as const;
const WORDS = 44;
type Words = Uint32Array & Record<2 | 3 | 6 | 12 | 22 | 24 | 26 | 28, number>;

export function libcWriter(koffi: Koffi): QuickWriter {
  const libc = koffi.load('libc.so.6');
  const open = libc.func('int open(const char *path, int flags, unsigned int mode)');
  // An address is passed as a number, which costs less than a buffer.
  const write = libc.func('long write(int fd, uintptr_t bytes, size_t count)');
  const fchown = libc.func('int fchown(int fd, unsigned int uid, unsigned int gid)');
  const futimens = libc.func('int futimens(int fd, uintptr_t times)');
  const fstat = libc.func('int fstat(int fd, uintptr_t stat)');
  const fchmod = libc.func('int fchmod(int fd, unsigned int mode)');
  const close = libc.func('int close(int fd)');
  const unlink = libc.func('int unlink(const char *path)');

  const words = new Uint32Array(new ArrayBuffer(WORDS * Uint32Array.BYTES_PER_ELEMENT)) as Words;
  const statAddress = Number(koffi.address(words));
  const timesAddress = statAddress + NEW_ACCESSED_S * Uint32Array.BYTES_PER_ELEMENT;
  /** A file system that refuses one of these calls, as a mounted bucket may, is not asked for each file twice. */
  let hasFailed = false;

  /** To the microsecond, as Node sets it. */
  const setTime = (fd: number, modifiedMs: number): boolean => {
    const seconds = modifiedMs / SECOND_MS;
    const nanoseconds = ((seconds % 1) * NANOSECONDS_A_SECOND) | 0;
    words[NEW_ACCESSED_S] = words[NEW_MODIFIED_S] = seconds;
    words[NEW_ACCESSED_NS] = words[NEW_MODIFIED_NS] = nanoseconds - (nanoseconds % NANOSECONDS_A_MICROSECOND);
    return seconds >= 0 && seconds < HIGH_WORD && futimens(fd, timesAddress) === 0;
  };

  /** The same text as `stampOf` makes. The file has under 4 GiB, and a time past 2106 would only get it hashed again. */
  const stamp = (): string => {
    const modifiedMs = words[MODIFIED_S] * SECOND_MS + words[MODIFIED_NS] / NANOSECONDS_A_MS;
    const changedMs = words[CHANGED_S] * SECOND_MS + words[CHANGED_NS] / NANOSECONDS_A_MS;
    return `${words[INODE_LOW] + words[INODE_HIGH] * HIGH_WORD}:${words[SIZE]}:${modifiedMs}:${changedMs}`;
  };

  return (body, owner): QuickWrite => {
    const bodyAddress = Number(koffi.address(body));
    return (path, from, length, mode, modifiedMs) => {
      if (hasFailed || !(from >= 0 && length >= 0 && from + length <= body.length)) return undefined;
      const fd = open(path, CREATE_FLAGS, mode);
      if (fd < 0) return undefined;
      const isWritten =
        (length === 0 || write(fd, bodyAddress + from, length) === length) &&
        (!owner || fchown(fd, owner.uid, owner.gid) === 0) &&
        (modifiedMs === null || setTime(fd, modifiedMs)) &&
        fstat(fd, statAddress) === 0 &&
        ((words[MODE] & 0o777) === mode || (fchmod(fd, mode) === 0 && fstat(fd, statAddress) === 0));
      if (close(fd) === 0 && isWritten) return stamp();
      unlink(path);
      hasFailed = true;
      return undefined;
    };
  };
}
