// The sandbox's half of a sync. The client sends this program to the Node on the tools drive, so it works with any
// image and any guest agent.
import { closeSync, lchownSync, openSync, type Stats, statSync, writeSync } from 'node:fs';
import { dirname } from 'node:path';
import { messageOf } from '../../shared/errors.ts';
import { type FlushAll, flushFileSystem, flushPath, makeFolders } from '../folder/flush.ts';
import type { PeerSettings, User } from '../protocol.ts';
import { Marker } from './marker.ts';
import { type Machine, PeerServer } from './server.ts';

const [STDOUT, STDERR, REAL_ROOT] = [1, 2, 3];

function nearest(folder: string): Stats {
  return statSync(folder, { throwIfNoEntry: false }) ?? nearest(dirname(folder));
}

/**
 * The tools drive's Node starts with that drive as its root, so the peer moves to the real root as the guest agent
 * does.
 */
async function enterGuest(settings: PeerSettings): Promise<Machine> {
  const libc = (await import('koffi')).default.load('libc.so.6');
  const call = (prototype: string, ...args: unknown[]): void => {
    if (libc.func(prototype)(...args) !== 0) throw new Error(`${prototype} failed`);
  };
  call('int fchdir(int fd)', REAL_ROOT);
  call('int chroot(const char *path)', '.');
  closeSync(REAL_ROOT);

  const syncfs = libc.func('int syncfs(int fd)');
  const flushAll: FlushAll = (folder) =>
    new Promise((resolve, reject) => {
      const fd = openSync(folder, 'r');
      syncfs.async(fd, (error: unknown, status: number) => {
        closeSync(fd);
        if (error || status !== 0) reject(error ?? new Error('its files could not be written to its disk'));
        else resolve();
      });
    });
  const marker = new Marker(settings, () => flushAll(settings.root));

  // Debian's Node refuses `process.setuid`.
  const become = ({ uid, gid }: User): void => {
    call('int setgroups(size_t count, void *groups)', 0, null);
    call('int setgid(unsigned int gid)', gid);
    call('int setuid(unsigned int uid)', uid);
  };
  // A folder's owner owns what is synced, and gains no rights by swapping a file for a link.
  const folder = nearest(settings.root);
  if (folder.uid !== 0) become(folder.uid === settings.user?.uid ? settings.user : folder);
  // In root's folders the peer stays root, and gives what it makes to the user that commands run as.
  const owner = folder.uid === 0 && settings.user?.uid !== 0 ? settings.user : undefined;
  const makeRoot = async (): Promise<void> => {
    const made = await makeFolders(settings.root);
    if (!owner) return;
    for (const path of made) lchownSync(path, owner.uid, owner.gid);
    await Promise.all(made.map(flushPath));
    become(owner);
  };
  return { marker, flushAll, makeRoot, owner };
}

function plainMachine(settings: PeerSettings): Machine {
  const marker = new Marker(settings, () => flushFileSystem(settings.root));
  return { marker, flushAll: flushFileSystem, makeRoot: async () => void (await makeFolders(settings.root)) };
}

try {
  const settings: PeerSettings = JSON.parse(process.argv.at(-1) as string);
  const machine = settings.onToolsDrive ? await enterGuest(settings) : plainMachine(settings);
  process.title = 'torpor-sync';
  new PeerServer(settings, machine).listen((line) => writeSync(STDOUT, line));
} catch (error) {
  writeSync(STDERR, messageOf(error));
  process.exit(1);
}
