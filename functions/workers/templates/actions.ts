// Starts each kind of step in the builder. Users' text reaches a script only as its arguments.
import { posix } from 'node:path';
import { hasCode } from '../../../shared/errors.ts';
import { KIB } from '../../../shared/units.ts';
import type { ExecResponse } from '../../../shared/wire/exec.ts';
import type { ProcessDetails } from '../../../shared/wire/processes.ts';
import type { ArchiveSource } from '../../control/templates/context/archive.ts';
import { inPieces } from '../../control/templates/context/pieces.ts';
import { repack } from '../../control/templates/context/repack.ts';
import type { Selection } from '../../control/templates/context/select.ts';
import type { Copy, Run } from '../../control/templates/dockerfile/plan.ts';
import type { Guest } from '../guest.ts';
import { BuildFailed } from './failures.ts';

/** In base64 it fits one JSON body. */
const INPUT_BYTES = 180 * KIB;
const COMPLAINT_MAX_CHARS = 500;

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
  const request = { cmd: '/bin/sh', args: ['-c', PREPARE, 'sh', owner ?? '0', path, otherwise], cwd: '/' };
  const { result, process_id } = await builder.call<ExecResponse>('POST', '/exec', request);
  if (process_id) throw new Error(result.error);
  const [, uid, gid, asIs] = /^(\d{1,7}) (\d{1,7})( as-is)?\n$/.exec(result.stdout) ?? [];
  if (result.exit_code === 0 && uid) return { uid: Number(uid), gid: Number(gid), pathIsFolder: asIs !== undefined };
  const complaint = result.error ?? (result.stderr.trim() || `The owner ${owner} has no number that COPY can use.`);
  throw new BuildFailed(complaint.slice(0, COMPLAINT_MAX_CHARS));
}

/** Starts a process and gives it all its input. One that ends early has its reason in its output. */
async function start(builder: Guest, command: object, input?: AsyncIterable<Uint8Array>): Promise<string> {
  const { process_id } = await builder.call<ProcessDetails>('POST', '/processes', command);
  const route = `/processes/${encodeURIComponent(process_id)}`;
  const write = (data_base64: string): Promise<unknown> =>
    builder
      .call('POST', `${route}/input`, { data_base64 })
      // The process's input buffer stayed full. Nothing was written, so the write can be repeated.
      .catch((error: unknown) => (hasCode(error, 'too_many_requests') ? write(data_base64) : Promise.reject(error)));
  try {
    if (input) for await (const piece of inPieces(input, INPUT_BYTES)) await write(piece.toString('base64'));
    await builder.call('POST', `${route}/stdin/close`);
  } catch (error) {
    if (!hasCode(error, 'conflict')) throw error;
  }
  return process_id;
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
