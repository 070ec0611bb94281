// Serves the files of every VM on one host. Its one argument is `StorageOptions` as JSON.
import { once } from 'node:events';
import { ftruncateSync, openSync, readFileSync, rmSync, writeSync } from 'node:fs';
import { createServer, type Socket } from 'node:net';
import { poll } from '../shared/async.ts';
import { Bucket } from '../shared/aws/bucket.ts';
import { isErrno, messageOf, TorporError } from '../shared/errors.ts';
import { log } from '../shared/log.ts';
import * as rpc from '../shared/protocols/storage/rpc.ts';
import { tryLock } from '../shared/system/lock.ts';
import { SECOND_MS } from '../shared/units.ts';
import { unmount } from './fuse/channel.ts';
import { FuseFileSystem } from './fuse/file-system.ts';
import { MountedStorage } from './mounted-storage.ts';
import { VolumeStore } from './volume-store.ts';

const LOCK_WAIT_MS = 2 * SECOND_MS;

const options: rpc.StorageOptions = JSON.parse(process.argv[2] ?? '');
const paths = rpc.serverPaths(options);

/** The kernel releases the lock when this process ends. */
async function lockFolder(): Promise<boolean> {
  const fd = openSync(paths.lock, 'a', 0o600);
  const attempt = (): true | undefined => {
    if (tryLock(fd)) return true;
    const holder = Number(readFileSync(paths.lock, 'latin1'));
    if (holder > 0 && rpc.isDead(holder)) unmount(paths.mount);
    return undefined;
  };
  if (!(await poll(attempt, { timeoutMs: LOCK_WAIT_MS }))) return false;
  ftruncateSync(fd);
  writeSync(fd, String(process.pid));
  return true;
}

function describe(error: unknown): NonNullable<rpc.Answer['error']> {
  if (error instanceof TorporError) return { code: error.code, message: error.message, details: error.details };
  log.error('a storage call failed', { error });
  const code = isErrno(error, 'ENOSPC', 'EDQUOT') ? 'disk_full' : 'internal';
  return { code, message: `Snapshot storage failed: ${messageOf(error)}`, details: {} };
}

function serveCalls(socket: Socket, methods: rpc.ServerMethods): void {
  rpc.send(socket, { version: rpc.RPC_VERSION, pid: process.pid });
  rpc.receive<rpc.Call>(socket, async ({ id, method, args }) => {
    try {
      if (typeof methods[method] !== 'function') {
        throw new TorporError('not_implemented', `This storage server is too old for ${method}.`);
      }
      rpc.send(socket, { id, result: await Reflect.apply(methods[method], methods, args) });
    } catch (error) {
      rpc.send(socket, { id, error: describe(error) });
    }
  });
}

async function main(): Promise<void> {
  if (!(await lockFolder())) process.exit(rpc.EXIT_ALREADY_RUNNING);
  const store = await VolumeStore.open({ ...options, bucket: new Bucket(options.bucket.address, options.bucket.name) });
  const fileSystem = await FuseFileSystem.mount(paths.mount);
  let ending: Promise<void> | undefined;
  const shutdown = (): Promise<void> => {
    ending ??= (async () => {
      rmSync(paths.socket, { force: true });
      // Unmounting comes first: exit waits for the threads that read the kernel's requests.
      fileSystem.unmount();
      await store.close().catch((error: unknown) => log.error('could not close the volumes', { error }));
      process.exit(0);
    })();
    return ending;
  };
  // A stray failure is logged and survived, because every VM on the host would die with this process.
  process.on('uncaughtException', (error) => log.error('unexpected failure', { error }));
  process.on('SIGTERM', shutdown).on('SIGINT', shutdown);
  fileSystem.ended.catch((error: unknown) => log.error('could not read from the kernel', { error })).then(shutdown);

  const methods = Object.assign(new MountedStorage(store, fileSystem), { shutdown });
  rmSync(paths.socket, { force: true });
  const server = createServer((socket) => serveCalls(socket, methods)).listen(paths.socket);
  await once(server, 'listening').catch((error: unknown) => {
    fileSystem.unmount();
    throw error;
  });
  log.info('storage server ready', { pid: process.pid });
}

process.umask(0o077);
main().catch((error: unknown) => {
  log.error('could not start', { reason: messageOf(error) });
  process.exit(1);
});
