import { randomBytes } from 'node:crypto';

export type ProcessKind = 'process' | 'pty' | 'exec';

/** The base64url of 16 bytes never ends in this, so it tells an exec's id from those of other processes. */
const EXEC_MARK = 'x';

/** An id made of the first 16 of `bytes`. */
export function newProcessId(kind: ProcessKind, bytes: Buffer = randomBytes(16)): string {
  const name = bytes.toString('base64url', 0, 16);
  if (kind === 'exec') return `proc_${name.slice(0, -1)}${EXEC_MARK}`;
  return `${kind === 'pty' ? 'pty' : 'proc'}_${name}`;
}

export function isExecId(processId: string): boolean {
  return processId.endsWith(EXEC_MARK);
}
