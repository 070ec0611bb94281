// Starts each kind of step in the builder. Users' text reaches a script only as its arguments.
import { posix } from 'node:path';
import { hasCode } from '../../../shared/errors.ts';
import { parseInput } from '../../../shared/http/input.ts';
import { newProcessId } from '../../../shared/process-ids.ts';
import type { Command } from '../../../shared/protocols/host/calls.ts';
import { HOUR_MS, KIB } from '../../../shared/units.ts';
import { StartProcess } from '../../../shared/wire/processes.ts';
import type { Guest } from '../../control/guest/guest.ts';
import { collect, isSpawnFailure, whyKilled } from '../../control/guest/output.ts';
import type { ArchiveSource } from '../../control/templates/context/archive.ts';
import { inPieces } from '../../control/templates/context/pieces.ts';
import { repack } from '../../control/templates/context/repack.ts';
import type { Selection } from '../../control/templates/context/select.ts';
import type { Copy, Run } from '../../control/templates/dockerfile/plan.ts';
import { BuildFailed } from './failures.ts';

/** In base64 it fits one call. */
const INPUT_BYTES = 180 * KIB;
const COMPLAINT_MAX_CHARS = 500;
const PREPARE_LIMITS = { timeoutMs: HOUR_MS, keepBytes: 64 * KIB };

/**
 * Takes an owner, a path and another folder. Makes the other folder, unless the path is a folder already. Prints the
 * owner's numbers, and then "as-is" if it made nothing.
 */
const PREPARE = `
set -eu
user=\${1%%:*} uid=\${1%%:*} gid=\${1%%:*}
fail() { echo "$1" >&2; exit 1; }
case $user in *[!0-9]*) uid=$(id -u -- "$user" 2>&-) && gid=$(id -g -- "$user") || fail "There is no user $user." ;; esac
case $1 in *:*) gid=\${1#*:} ;; esac
case $gid in *[!0-9]*)
  entry=$(getent group -- "$gid") || fail "There is no group $gid."
  entry=\${entry#*:*:} gid=\${entry%%:*} ;;
esac
make() { [ -d "$1/" ] || { make "\${1%/*}"; mkdir -m 755 -- "$1"; chown "+$uid:+$gid" -- "$1"; }; }
if [ -d "$2" ]; then echo "$uid $gid as-is"; else make "\${3%/}"; echo "$uid $gid"; fi
`;

/** Names are already checked, and `--absolute-names` only stops tar from second-guessing links. */
const UNPACK = ['-xpf', '-', '--numeric-owner', '--same-owner', '--keep-directory-symlink', '--absolute-names'];

export async function prepareFolder(
  builder: Guest,
  owner: string | undefined,
  path: string,
  otherwise: string = path,
): Promise<{ uid: number; gid: number; pathIsFolder: boolean }> {
  const command = { cmd: '/bin/sh', args: ['-c', PREPARE, 'sh', owner ?? '0', path, otherwise], cwd: '/' };
  const { stdout, stderr, end } = await builder
    .output('exec', { ...command, ...PREPARE_LIMITS, processId: newProcessId('exec'), stdinBase64: '' })
    .then(collect, (error: unknown) => Promise.reject(isSpawnFailure(error) ? new BuildFailed(error.message) : error));
  if (end.type === 'detached') throw new Error(end.reason);
  const [, uid, gid, asIs] = /^(\d{1,7}) (\d{1,7})( as-is)?\n$/.exec(stdout.toString()) ?? [];
  if (end.exitCode === 0 && uid) return { uid: Number(uid), gid: Number(gid), pathIsFolder: asIs !== undefined };
  const complaint =
    whyKilled(end, PREPARE_LIMITS.timeoutMs) ??
    (stderr.toString().trim() || `The owner ${owner} has no number that COPY can use.`);
  throw new BuildFailed(complaint.slice(0, COMPLAINT_MAX_CHARS));
}

/** Starts a process and gives it all its input. One that ends early has its reason in its output. */
async function start(builder: Guest, command: Command, input?: AsyncIterable<Uint8Array>): Promise<string> {
  // A Dockerfile's command has the same limits as any other.
  parseInput(StartProcess, command, 'body');
  const processId = newProcessId('process');
  await builder.call('spawn', { ...command, processId });
  const write = (base64: string): Promise<unknown> =>
    builder
      .call('input', { processId, base64 })
      // The process's input buffer stayed full. Nothing was written, so the write can be repeated.
      .catch((error: unknown) => (hasCode(error, 'too_many_requests') ? write(base64) : Promise.reject(error)));
  try {
    if (input) for await (const piece of inPieces(input, INPUT_BYTES)) await write(piece.toString('base64'));
    await builder.call('closeStdin', { processId });
  } catch (error) {
    if (!hasCode(error, 'conflict')) throw error;
  }
  return processId;
}

export function startRun(builder: Guest, { command, env, proxies, cwd, user }: Run): Promise<string> {
  const [cmd, ...args] = typeof command === 'string' ? ['/bin/sh', '-c', command] : command;
  return start(builder, { cmd, args, cwd, user, env: Object.fromEntries([...proxies, ...env]) });
}

/** The files stream into `tar`, so no copy of the archive is left in the template's blocks. */
export async function startCopy(
  builder: Guest,
  { destination, owner, mode }: Copy,
  { files, isOneFile }: Selection,
  source: ArchiveSource,
): Promise<string> {
  const mayRename = isOneFile && !destination.endsWith('/');
  const parent = mayRename ? posix.dirname(destination) : destination;
  const { uid, gid, pathIsFolder } = await prepareFolder(builder, owner, destination, parent);
  const renamed = mayRename && !pathIsFolder;
  const named = renamed ? files.map(({ node }) => ({ path: posix.basename(destination), node })) : files;
  const command = { cmd: 'tar', args: UNPACK, cwd: renamed ? parent : destination };
  return start(builder, command, repack(source, named, { uid, gid, mode }));
}
