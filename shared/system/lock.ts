import { isErrno } from '../errors.ts';
import { checked, libc } from './libc.ts';

const LOCK = { shared: 1, exclusive: 2 };
const NONBLOCKING = 4;

const flock = libc.func('int flock(int fd, int operation)');

/** Locks an open file unless another's lock is in the way. Closing the file, or dying, lets it go. */
export function tryLock(fd: number, kind: keyof typeof LOCK = 'exclusive'): boolean {
  try {
    checked('flock', flock(fd, LOCK[kind] | NONBLOCKING));
    return true;
  } catch (error) {
    if (isErrno(error, 'EAGAIN')) return false;
    throw error;
  }
}
