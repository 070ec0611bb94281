import { getSystemErrorName } from 'node:util';
import koffi from 'koffi';

/** The C library, for system calls that Node does not offer. Each module declares the functions it needs. */
export const libc = koffi.load('libc.so.6');

/** Passes on a call's result, or throws an error shaped like Node's own when it is negative. */
export function checked(call: string, result: number): number {
  if (result >= 0) return result;
  const code = getSystemErrorName(-koffi.errno());
  throw Object.assign(new Error(`${call} failed: ${code}`), { code, syscall: call });
}
