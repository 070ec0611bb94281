// An agent without `durable-files` is told to flush everything after each change. One without `file-owners` makes
// everything as root, so scripts make the folders first and hand the file over afterwards.
import { posix } from 'node:path';
import type { Feature } from '../../../shared/protocols/guest/protocol.ts';
import type { Guest } from '../guest.ts';
import { runScript } from './script.ts';

/** Takes an owner, a folder to make, and perhaps a file. Prints `new` if that file does not exist. */
const PREPARE = `
make() {
  [ -d "$2" ] || make "$1" "$(dirname "$2")"
  [ -d "$2" ] || { mkdir -p "$2"; chown -h "$1" "$2" 2>/dev/null || true; }
}
make "$1" "$2"
[ -e "\${3-/}" ] || echo new`;
/** Takes an owner and a file. A change of owner clears the setuid bit, so the mode is set again. */
const HAND_OVER = 'mode=$(stat -Lc %a "$2") && chown "$1" "$2" && chmod "$mode" "$2" || true';

type FileCalls = Pick<Guest, 'writeFile' | 'makeDirectory' | 'move' | 'remove'>;

export function fileFallbacks(
  guest: Guest,
  lacks: (feature: Feature) => boolean,
  flush: () => Promise<unknown>,
): FileCalls {
  const flushed = async <T>(result: T): Promise<T> => {
    if (lacks('durable-files')) await flush();
    return result;
  };
  const needsOwner = (user: string | undefined): user is string => user !== undefined && lacks('file-owners');
  const numbersOf = (user: string): Promise<string> => runScript(guest, 'echo $(id -u):$(id -g)', [], user);

  return {
    async writeFile(path, body, options) {
      const user = options?.user;
      const owner = needsOwner(user) && (await numbersOf(user));
      const isNew = owner && (await runScript(guest, PREPARE, [owner, posix.dirname(path), path])) === 'new';
      const bytes = await guest.writeFile(path, body, options);
      if (isNew) await runScript(guest, HAND_OVER, [owner, path]);
      return flushed(bytes);
    },
    async makeDirectory(path, user) {
      const owner = needsOwner(user) && (await numbersOf(user));
      if (owner) await runScript(guest, PREPARE, [owner, path]);
      return flushed(await guest.makeDirectory(path, user));
    },
    async move(from, to, overwrite, user) {
      const owner = needsOwner(user) && (await numbersOf(user));
      if (owner && !to.startsWith(`${from}/`)) {
        // A move that is refused for want of a source makes no folder.
        await guest.stat(from);
        await runScript(guest, PREPARE, [owner, posix.dirname(to)]);
      }
      return flushed(await guest.move(from, to, overwrite, user));
    },
    remove: async (path, recursive) => flushed(await guest.remove(path, recursive)),
  };
}
