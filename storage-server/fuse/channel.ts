import { openSync, read, writev, writevSync } from 'node:fs';
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { promisify } from 'node:util';
import { isErrno, messageOf, TorporError } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { perCore } from '../../shared/system/cores.ts';
import { checked, libc } from '../../shared/system/libc.ts';
import { withBuffer } from './buffers.ts';
import { parseRequest, type Request, replyHeader } from './protocol.ts';

const mount = libc.func('int mount(const char *, const char *, const char *, unsigned long, const char *)');
const umount2 = libc.func('int umount2(const char *, int)');
const readAsync = promisify(read);
const writevAsync = promisify(writev);

const NO_SUID_DEV_ATIME = 2 | 4 | 1024;
/** Forcing also fails every request in progress, and cuts off copies of the mount in other namespaces. */
const FORCE_AND_DETACH = 1 | 2;
/** Concurrent reads of /dev/fuse. Each keeps one pool thread blocked in the kernel. */
const READERS = perCore(1, 4, 32);
/** How much the kernel reads around a page fault. The server reads further ahead without making the fault wait. */
const READ_AHEAD_KIB = 256;

/** Removes whatever is mounted there, alive or dead. */
export function unmount(path: string): void {
  try {
    for (;;) checked('umount2', umount2(path, FORCE_AND_DETACH));
  } catch (error) {
    if (!isErrno(error, 'EINVAL', 'ENOENT')) throw error;
  }
}

function totalBytes(parts: Buffer[]): number {
  return parts.reduce((sum, part) => sum + part.length, 0);
}

/** One mount's connection to the kernel. This process must never touch the mount, or it could wait for itself. */
export class FuseChannel {
  readonly path: string;
  readonly #fd: number;

  private constructor(path: string, fd: number) {
    this.path = path;
    this.#fd = fd;
  }

  static async mount(path: string): Promise<FuseChannel> {
    unmount(path);
    await mkdir(path, { recursive: true });
    try {
      const fd = openSync('/dev/fuse', 'r+');
      const options = `fd=${fd},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions`;
      checked('mount', mount('torpor', path, 'fuse.torpor', NO_SUID_DEV_ATIME, options));
      return new FuseChannel(path, fd);
    } catch (cause) {
      const message = `Could not mount FUSE, which needs root and /dev/fuse: ${messageOf(cause)}`;
      throw new TorporError('unavailable', message, {}, { cause });
    }
  }

  /** Hands over requests until the mount is gone. A request's body is good until `handle` settles. */
  serve(handle: (request: Request) => Promise<void>): Promise<void> {
    return new Promise((resolve, reject) => {
      const next = (): void => {
        withBuffer(async (buffer) => {
          const received = await this.#receive(buffer);
          if (!received) return resolve();
          next();
          await handle(parseRequest(received));
        }).catch(reject);
      };
      for (let reader = 0; reader < READERS; reader++) next();
    });
  }

  /** Call once the kernel has had the answer to its first request, which resets this. */
  async tuneReadAhead(): Promise<void> {
    try {
      const mounts = (await readFile('/proc/self/mountinfo', 'utf8')).split('\n').map((line) => line.split(' '));
      const device = mounts.findLast((fields) => fields[4] === this.path)?.[2];
      await writeFile(`/sys/class/bdi/${device}/read_ahead_kb`, String(READ_AHEAD_KIB));
    } catch (error) {
      log.warn("kept the kernel's default read-ahead", { error: messageOf(error) });
    }
  }

  reply(unique: bigint, status: number, ...payload: Buffer[]): void {
    try {
      writevSync(this.#fd, [replyHeader(unique, status, totalBytes(payload)), ...payload]);
    } catch (error) {
      // The request was answered already or given up, or the mount is gone.
      if (!isErrno(error, 'ENOENT', 'ENODEV')) log.error('the kernel refused a reply', { error });
    }
  }

  /**
   * Gives false when the kernel does not know the file. Runs on another thread, since the kernel may wait for a lock
   * that only a reply from this one releases.
   */
  async notify(code: number, ...payload: Buffer[]): Promise<boolean> {
    try {
      await writevAsync(this.#fd, [replyHeader(0n, code, totalBytes(payload)), ...payload]);
      return true;
    } catch (error) {
      if (isErrno(error, 'ENOENT', 'ENODEV')) return false;
      throw error;
    }
  }

  async #receive(buffer: Buffer): Promise<Buffer | undefined> {
    for (;;) {
      try {
        return buffer.subarray(0, (await readAsync(this.#fd, buffer, 0, buffer.length, null)).bytesRead);
      } catch (error) {
        if (isErrno(error, 'ENODEV', 'ECONNABORTED')) return undefined;
        if (!isErrno(error, 'EINTR', 'ENOENT', 'EAGAIN')) throw error;
      }
    }
  }
}
