import { constants as fileModes, readFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { constants } from 'node:os';
import { isErrno } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import { withBuffer } from './buffers.ts';
import { FuseChannel, unmount } from './channel.ts';
import * as fuse from './protocol.ts';

const { EINTR, EIO, ENOENT, ENOSPC, ENOSYS, EPERM, EROFS, ESTALE } = constants.errno;
const NOTHING = Buffer.alloc(0);
/** How often a request that was interrupted, and is still stuck, is looked at. */
const INTERRUPT_CHECK_MS = 200;
const SIGKILL_PENDING = /^SigPnd:\s*[0-9a-f]*[13579bdf][0-9a-f]{2}$/m;

/** The open file that a read comes through. */
export interface ReadSource {
  /** The process that opened it. */
  pid: number;
  /** Whether it was opened to bypass the page cache. */
  isDirect: boolean;
}

/** Fails a read that the kernel will ask for again in smaller parts, if it needs them. It is no fault. */
export class ReadDeclined extends Error {}

export interface ServedFile {
  readonly bytes: number;
  /** Fills `into`, which lies within the file. */
  read(offset: number, into: Buffer, source: ReadSource): Promise<void>;
  /** Without it the file never changes, and the kernel caches it. With it, every read and write comes here. */
  readonly writer?: { write(offset: number, data: Buffer): Promise<void>; flush(): Promise<void> };
  /**
   * Called once for each open of a file without a `writer`, which can be opened for writing only if this gives true.
   * Such an opener can change the cached pages of all readers, through a shared mapping.
   */
  grantsWriteAccess?(opener: { pid: number; uid: number }): boolean;
  onOpen?(pid: number): void;
  /** The kernel has dropped the file and its cached pages. */
  onForget?(): void;
}

/** A file's place in the mount. */
export interface Entry {
  readonly path: string;
  /** Puts a read-only file's bytes in the page cache. Gives false when the kernel does not know the file. */
  store(offset: number, data: Buffer): Promise<boolean>;
  /** Whoever still has the file open gets errors from now on. */
  remove(): void;
}

interface Pending {
  request: fuse.Request;
  watch?: NodeJS.Timeout;
}

/**
 * One flat folder of files. It cannot be listed, and a name is never used twice. Only root may enter it, so a VMM has
 * just the files that root has opened or mounted for it.
 */
export class FuseFileSystem {
  /** Settles when the mount is gone. */
  readonly ended: Promise<void>;
  readonly #channel: FuseChannel;
  readonly #nodes = new Map<number, { name: string; file: ServedFile }>();
  readonly #pending = new Map<bigint, Pending>();
  #nextNodeId = fuse.ROOT_ID + 1;

  private constructor(channel: FuseChannel) {
    this.#channel = channel;
    this.ended = channel.serve((request) => this.#handle(request));
  }

  static async mount(path: string): Promise<FuseFileSystem> {
    return new FuseFileSystem(await FuseChannel.mount(path));
  }

  add(label: string, file: ServedFile): Entry {
    const nodeId = this.#nextNodeId++;
    // The process id keeps a path from an earlier server from opening some other volume's file.
    const name = `${nodeId}-${process.pid}-${label}`;
    this.#nodes.set(nodeId, { name, file });
    return {
      path: `${this.#channel.path}/${name}`,
      store: (offset, data) =>
        this.#channel.notify(fuse.NOTIFY.store, fuse.rangeNotice(nodeId, offset, data.length), data),
      remove: () => {
        this.#nodes.delete(nodeId);
        this.#channel.notify(fuse.NOTIFY.invalidateEntry, fuse.invalidateEntryNotice(name)).catch((error: unknown) => {
          log.warn('could not drop a file from the page cache', { name, error });
        });
      },
    };
  }

  unmount(): void {
    unmount(this.#channel.path);
  }

  async #handle(request: fuse.Request): Promise<void> {
    const { op, body, nodeId } = request;
    if (op === fuse.OP.interrupt) return this.#interrupt(body.readBigUInt64LE());
    if (op === fuse.OP.forget) return this.#nodes.get(nodeId)?.file.onForget?.();
    if (op === fuse.OP.batchForget) {
      for (let at = 8; at < body.length; at += 16) this.#nodes.get(fuse.u64At(body, at))?.file.onForget?.();
      return;
    }
    this.#pending.set(request.unique, { request });
    try {
      const file = this.#nodes.get(nodeId)?.file;
      if (file) await this.#onFile(request, file);
      else this.#answer(request, this.#onOther(request));
    } catch (error) {
      const isFull = isErrno(error, 'ENOSPC', 'EDQUOT');
      const isFault = !isFull && !(error instanceof ReadDeclined) && this.#nodes.has(nodeId);
      if (isFault) log.warn('a file request failed', { op, nodeId, error });
      this.#answer(request, isFull ? ENOSPC : EIO);
    }
  }

  /** Sends a payload or an errno, once. */
  #answer({ unique }: fuse.Request, outcome: Buffer | number): void {
    clearInterval(this.#pending.get(unique)?.watch);
    if (!this.#pending.delete(unique)) return;
    if (typeof outcome === 'number') this.#channel.reply(unique, -outcome);
    else this.#channel.reply(unique, 0, outcome);
  }

  async #onFile(request: fuse.Request, file: ServedFile): Promise<void> {
    const { op, body, nodeId } = request;
    switch (op) {
      case fuse.OP.read: {
        const offset = fuse.u64At(body, 8);
        const bytes = Math.min(body.readUInt32LE(16), file.bytes - offset);
        if (bytes <= 0) return this.#answer(request, NOTHING);
        // The kernel would fill the rest of a short answer with zeros.
        if (bytes > fuse.MAX_TRANSFER_BYTES) throw new Error(`A read of ${bytes} bytes is more than was agreed.`);
        const source = { pid: fuse.u64At(body, 0), isDirect: (body.readUInt32LE(32) & fileModes.O_DIRECT) !== 0 };
        return withBuffer(async (buffer) => {
          await file.read(offset, buffer.subarray(0, bytes), source);
          this.#answer(request, buffer.subarray(0, bytes));
        });
      }
      case fuse.OP.write: {
        const data = body.subarray(fuse.WRITE_ARGUMENT_BYTES);
        if (!file.writer) {
          this.#answer(request, EROFS);
          // The kernel put the refused bytes in the page cache before it asked, and would leave them there.
          const notice = fuse.rangeNotice(nodeId, fuse.u64At(body, 8), data.length);
          await this.#channel.notify(fuse.NOTIFY.invalidatePages, notice);
          return;
        }
        await file.writer.write(fuse.u64At(body, 8), data);
        return this.#answer(request, fuse.writeReply(data.length));
      }
      case fuse.OP.fsync:
        await file.writer?.flush();
        return this.#answer(request, NOTHING);
      case fuse.OP.open: {
        const wantsToWrite = (body.readUInt32LE() & (fileModes.O_WRONLY | fileModes.O_RDWR)) !== 0;
        const pid = processOf(request.pid);
        const mayWrite = file.writer !== undefined || file.grantsWriteAccess?.({ pid, uid: request.uid });
        if (wantsToWrite && !mayWrite) return this.#answer(request, EROFS);
        const { directIo, keepCache, noFlush } = fuse.OPEN_FLAG;
        // The handle names the opener, since a page fault can also be served by one of the kernel's own threads.
        this.#answer(request, fuse.openReply(noFlush | (file.writer ? directIo : keepCache), pid));
        return file.onOpen?.(pid);
      }
      case fuse.OP.getattr:
        return this.#answer(request, fuse.attributesReply(attributesOf(nodeId, file)));
      case fuse.OP.setattr: {
        // Owners, modes and times are accepted and stay as they are, and so is the size that the file already has.
        const resizes = (body.readUInt32LE() & fuse.SETATTR_SIZE) !== 0 && fuse.u64At(body, 16) !== file.bytes;
        return this.#answer(request, resizes ? EPERM : fuse.attributesReply(attributesOf(nodeId, file)));
      }
      default:
        return this.#answer(request, this.#onOther(request));
    }
  }

  /** Requests for the folder, for a removed file, or that are the same for every file. */
  #onOther({ op, body, nodeId }: fuse.Request): Buffer | number {
    switch (op) {
      case fuse.OP.init:
        setImmediate(() => void this.#channel.tuneReadAhead());
        return fuse.initReply(body);
      case fuse.OP.lookup: {
        const name = body.toString('latin1', 0, body.length - 1);
        const id = Number.parseInt(name, 10);
        const node = this.#nodes.get(id);
        return node?.name === name ? fuse.entryReply(attributesOf(id, node.file)) : ENOENT;
      }
      case fuse.OP.getattr:
        if (nodeId !== fuse.ROOT_ID) return ESTALE;
        return fuse.attributesReply({ nodeId, mode: fileModes.S_IFDIR | 0o700, bytes: 0, isFixed: true });
      case fuse.OP.statfs:
        return fuse.statfsReply();
      case fuse.OP.opendir:
        return fuse.openReply(0);
      case fuse.OP.readdir:
      case fuse.OP.release:
      case fuse.OP.releasedir:
      case fuse.OP.destroy:
        return NOTHING;
      case fuse.OP.open:
      case fuse.OP.setattr:
        return ESTALE;
      case fuse.OP.read:
      case fuse.OP.write:
      case fuse.OP.fsync:
        return EIO;
      default:
        return ENOSYS;
    }
  }

  /**
   * A thread that waits for a reply cannot be killed or frozen, so while the bucket is away it has to be let go. Disk
   * calls are retried after EINTR. A page fault would end in SIGBUS, so that is only done to a thread that is dying.
   */
  #interrupt(unique: bigint): void {
    const pending = this.#pending.get(unique);
    if (!pending || pending.watch) return;
    const { request } = pending;
    if (request.op !== fuse.OP.read && request.op !== fuse.OP.write) return;
    const isDisk = this.#nodes.get(request.nodeId)?.file.writer !== undefined;
    pending.watch = setInterval(async () => {
      // A thread that is gone has no status, and waits for nothing.
      const status = isDisk ? '' : await readFile(`/proc/${request.pid}/status`, 'utf8').catch(() => '');
      if (isDisk || SIGKILL_PENDING.test(status)) this.#answer(request, EINTR);
    }, INTERRUPT_CHECK_MS);
  }
}

/** The process that a thread belongs to. All threads that this server cannot see count as process 0. */
function processOf(threadId: number): number {
  try {
    return Number(/^Tgid:\s*(\d+)$/m.exec(readFileSync(`/proc/${threadId}/status`, 'latin1'))?.[1] ?? 0);
  } catch (error) {
    if (isErrno(error, 'ENOENT', 'ESRCH')) return 0;
    throw error;
  }
}

function attributesOf(nodeId: number, file: ServedFile): fuse.Attributes {
  return { nodeId, mode: fileModes.S_IFREG | 0o666, bytes: file.bytes, isFixed: !file.writer };
}
