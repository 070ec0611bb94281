// Freezes a host's guests when its agent has not renewed the lease in time, whether the agent hangs or is gone.
// It uses no network and no disk, so whatever stopped the agent cannot stop it. Its arguments are its folder and how
// often to look.
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { isErrno } from '../../shared/errors.ts';
import { readIfThere, replaceFile, sinceBootMs, WatchdogFolder } from './folder.ts';

const [path = '', everyMs] = process.argv.slice(2);
const folder = new WatchdogFolder(path);

/** Gives whether the guest is still there. */
function freeze(name: string): boolean {
  const cgroup = readIfThere(folder.guest(name));
  if (!cgroup || !readIfThere(join(cgroup, 'cgroup.events'))?.includes('populated 1')) return false;
  writeFileSync(join(cgroup, 'cgroup.freeze'), '1');
  // The mark is written after the freeze, and the agent removes it before a thaw. So a frozen guest always has a mark,
  // or is about to.
  if (!existsSync(folder.frozen(name))) replaceFile(folder.frozen(name), `${Date.now()}`);
  return true;
}

/** Gives whether there is anything left to watch. */
function check(): boolean {
  if (!existsSync(folder.path)) return false;
  if (sinceBootMs() < Number(readIfThere(folder.deadline))) return true;
  // Guests are frozen again at every check, because an agent that stalled just before a thaw will still carry it out.
  const living = folder.names('guest').filter((name) => {
    try {
      return freeze(name);
    } catch (error) {
      return !isErrno(error, 'ENOENT', 'ENODEV');
    }
  });
  return living.length > 0;
}

setInterval(() => check() || process.exit(0), Number(everyMs));
