import { getSystemErrorMap } from 'node:util';
import { type ErrorCode, messageOf, TorporError } from '../shared/errors.ts';

const CODE_BY_ERRNO: Record<string, ErrorCode> = {
  ENOENT: 'not_found',
  ENOSPC: 'disk_full',
  EDQUOT: 'disk_full',
  EEXIST: 'conflict',
  ENOTEMPTY: 'conflict',
  EBUSY: 'conflict',
  EFBIG: 'too_large',
  EMFILE: 'too_many_requests',
  ENFILE: 'too_many_requests',
  ENOMEM: 'too_many_requests',
};

function errnoOf(error: unknown): string | undefined {
  const code = (error as NodeJS.ErrnoException | undefined)?.code;
  return typeof code === 'string' && /^E[A-Z0-9]+$/.test(code) ? code : undefined;
}

/** Why a call failed, without the system call's name or a temporary path. */
export function reasonOf(error: unknown): string {
  const errno = errnoOf(error);
  return [...getSystemErrorMap().values()].find(([name]) => name === errno)?.[1] ?? errno ?? messageOf(error);
}

/** Runs `work`, and words a failed system call as a refusal such as "Cannot read /a: permission denied." */
export async function mapErrno<T>(action: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    const errno = errnoOf(error);
    if (!errno) throw error;
    throw new TorporError(CODE_BY_ERRNO[errno] ?? 'invalid_request', `Cannot ${action}: ${reasonOf(error)}.`);
  }
}
