// The sandbox's half of a sync. The client sends this program to the Node on the tools drive, so it works with any
// image and any guest agent.
import { closeSync, lchownSync, openSync, type Stats, statSync, writeSync } from 'node:fs';
import { dirname } from 'node:path';
import { messageOf } from '../../shared/errors.ts';
import { ROOT_DESCRIPTOR } from '../../shared/protocols/guest/layout.ts';
import { type FlushAll, flushFileSystem, flushPath, makeFolders } from '../folder/flush.ts';
import type { PeerSettings, User } from '../protocol.ts';
import { type Koffi, libcWriter } from './libc-writer.ts';
import { Marker } from './marker.ts';
import { type Machine, PeerServer } from './server.ts';

const [STDOUT, STDERR] = [1, 2];
/** Where every tools drive has it, including those inside stored snapshots. */
const KOFFI_ADDON = '/node_modules/@koromix/koffi-linux-x64/linux_x64/koffi.node';

/** Only the native half: finding and compiling the package around it would take longer than the whole peer does. */
function loadKoffi(): Koffi {
  const addon = { exports: {} };
  process.dlopen(addon, KOFFI_ADDON);
  return addon.exports as Koffi;
}

function nearest(folder: string): Stats {
  return statSync(folder, { throwIfNoEntry: false }) ?? nearest(dirname(folder));
}

/**
 * The tools drive's Node starts with that drive as its root, so the peer moves to the real root as the guest agent
 * does.
 */
function enterGuest(settings: PeerSettings): Machine {
  const koffi = loadKoffi();
  const libc = koffi.load('libc.so.6');
  const call = (prototype: string, ...args: unknown[]): void => {
    if (libc.func(prototype)(...args) !== 0) throw new Error(`${prototype} failed`);
  };
  call('int fchdir(int fd)', ROOT_DESCRIPTOR);
  call('int chroot(const char *path)', '.');
  closeSync(ROOT_DESCRIPTOR);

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
  return { marker, flushAll, makeRoot, owner, quickWriter: libcWriter(koffi) };
}

function plainMachine(settings: PeerSettings): Machine {
  const marker = new Marker(settings, () => flushFileSystem(settings.root));
  return { marker, flushAll: flushFileSystem, makeRoot: async () => void (await makeFolders(settings.root)) };
}

try {
  const settings: PeerSettings = JSON.parse(process.argv.at(-1) as string);
  const machine = settings.onToolsDrive ? enterGuest(settings) : plainMachine(settings);
  process.title = 'torpor-sync';
  new PeerServer(settings, machine).listen((line) => writeSync(STDOUT, line));
} catch (error) {
  writeSync(STDERR, messageOf(error));
  process.exit(1);
}
