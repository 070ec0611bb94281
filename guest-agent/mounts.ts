// Buckets are mounted by s3fs, which talks to the host's proxy. Nothing is remembered here: the mount table and the
// cgroups say what there is, so a restarted agent carries on. No call but `mount` asks s3fs anything, as it may hang.

import { existsSync, mkdirSync, readdirSync, readFileSync, rmdirSync } from 'node:fs';
import { mkdir, realpath, statfs } from 'node:fs/promises';
import { poll } from '../shared/async.ts';
import { TorporError } from '../shared/errors.ts';
import { BUCKET_PROXY_PORT, GATEWAY_ADDRESS } from '../shared/protocols/guest/addresses.ts';
import { RUN_DIR, TOOLS_DIR, WORK_CGROUP } from '../shared/protocols/guest/layout.ts';
import type { MountSpec } from '../shared/protocols/guest/messages.ts';
import { type Calls, OPEN_FILES_MAX } from '../shared/protocols/guest/protocol.ts';
import { Serial } from '../shared/serial.ts';
import { MINUTE_MS } from '../shared/units.ts';
import { mapErrno } from './errors.ts';
import { launch, toolCommand } from './launch.ts';
import { ManagedProcess } from './managed-process.ts';
import { descriptorsOf, filesOpenForWriting, syncFiles, tryRead } from './open-files.ts';
import { OutputLog } from './output-log.ts';
import { close, kill, libc, onThreadPool, pidfdOpen, shutdown } from './syscalls.ts';
import { findUser } from './users.ts';

/** The kernel's view of each FUSE connection is mounted here, from the first bucket on. */
const CONNECTIONS_DIR = `${RUN_DIR}/fuse`;
const SOURCE = 'torpor:';
const CGROUP = 'mount-';
const START_MS = 2 * MINUTE_MS;
const SHOWN_CHARS = 400;
const FUSE_MAGIC = 0x65735546;
const [MS_RDONLY, MNT_FORCE, MNT_DETACH, SHUT_RDWR, SIGKILL] = [1, 1, 2, 2, 9];

const S3FS_OPTIONS = [
  `url=http://${GATEWAY_ADDRESS}:${BUCKET_PROXY_PORT}`,
  `mime=${TOOLS_DIR}/mime.types`,
  ...['subtype=s3fs', 'allow_other', 'nonempty', 'use_path_request_style', 'listobjectsv2', 'retries=3'],
  // The proxy signs, so hashing every byte here would serve nothing.
  ...['sigv4', 'enable_unsigned_payload'],
  // Other programs write objects without modes, and folders without objects.
  ...['compat_dir', 'complement_stat'],
  // What another sandbox has just written can be opened at once.
  ...['disable_noobj_cache', 'stat_cache_expire=10', 'max_stat_cache_size=10000'],
  // R2 takes only parts of equal size.
  'nomixupload',
];
/** s3fs runs under the limits of users' processes, and the OOM killer takes it last. */
const ENTER_CGROUP =
  'mkdir -p "$0" && echo $$ > "$0/cgroup.procs" && echo -900 > /proc/self/oom_score_adj && exec "$@"';

const mountCall = libc.func('int mount(const char *source, const char *path, const char *type, long flags, void *)');
const unmountCall = libc.func('int umount2(const char *path, int flags)');
const pidfdGetFd = libc.func('int pidfd_getfd(int pidfd, int fd, unsigned int flags)');

interface Mounted {
  id: string;
  path: string;
  /** The FUSE connection's number. The placeholder file system under a mount has none. */
  connection?: string;
}

/** Torpor's mounts. Where several are stacked on one path, the lowest comes first. */
function mountTable(): Mounted[] {
  return readFileSync('/proc/self/mountinfo', 'utf8')
    .split('\n')
    .flatMap((line) => {
      const [own = '', rest = ''] = line.split(' - ');
      const [[, , device = '', , escaped = ''], [type, source]] = [own.split(' '), rest.split(' ')];
      if (!source?.startsWith(SOURCE)) return [];
      const path = escaped.replace(/\\([0-7]{3})/g, (_match, octal) => String.fromCharCode(Number.parseInt(octal, 8)));
      return { id: source.slice(SOURCE.length), path, connection: type === 'tmpfs' ? undefined : device.split(':')[1] };
    });
}

const cgroupOf = (id: string): string => `${WORK_CGROUP}/${CGROUP}${id}`;

function processesOf(id: string): number[] {
  const text = tryRead(() => readFileSync(`${cgroupOf(id)}/cgroup.procs`, 'utf8')) ?? '';
  return text.split('\n').filter(Boolean).map(Number);
}

function isLive(id: string, table: Mounted[] = mountTable()): boolean {
  return table.some((entry) => entry.id === id && entry.connection) && processesOf(id).length > 0;
}

async function unmount(id: string, entries: Mounted[]): Promise<void> {
  // s3fs is killed first, because on a clean exit it would unmount whatever is at its path by then.
  for (const pid of processesOf(id)) kill(pid, SIGKILL);
  for (const { path } of entries.toReversed()) {
    // A mount that cannot be unmounted stays behind, dead. The host's proxy refuses its requests.
    await onThreadPool(unmountCall, path, MNT_FORCE | MNT_DETACH).catch(() => {});
  }
}

/** Puts an empty read-only file system at the path, so that writes never land on the root disk in the bucket's stead. */
async function mountPlaceholder({ id, path }: MountSpec): Promise<void> {
  if (mountTable().some((entry) => entry.id === id && !entry.connection)) return;
  await mkdir(path, { recursive: true });
  await onThreadPool(mountCall, `${SOURCE}${id}`, path, 'tmpfs', MS_RDONLY, null);
}

/** A call whose connection was cut by a pause keeps running, and the next call must not overtake it. */
const changes = new Serial();

export function keepMounts(wanted: MountSpec[]): Promise<{ live: string[] }> {
  return changes.run(async () => {
    if (!existsSync(CONNECTIONS_DIR)) {
      mkdirSync(CONNECTIONS_DIR);
      await onThreadPool(mountCall, 'fusectl', CONNECTIONS_DIR, 'fusectl', 0, null);
    }
    const table = mountTable();
    const live = wanted.map(({ id }) => id).filter((id) => isLive(id, table));
    for (const id of new Set(table.map((entry) => entry.id))) {
      if (live.includes(id)) continue;
      const stays = wanted.some((spec) => spec.id === id);
      await unmount(
        id,
        table.filter((entry) => entry.id === id && (entry.connection || !stays)),
      );
    }
    for (const name of readdirSync(WORK_CGROUP)) {
      const isStale = name.startsWith(CGROUP) && !wanted.some(({ id }) => name === `${CGROUP}${id}`);
      if (isStale) tryRead(() => rmdirSync(`${WORK_CGROUP}/${name}`));
    }
    // `mount` tries again, and says why it fails.
    for (const spec of wanted) if (!live.includes(spec.id)) await mountPlaceholder(spec).catch(() => {});
    return { live };
  });
}

async function startS3fs({ id, path, readOnly, user }: MountSpec): Promise<void> {
  const owner = user ? await findUser(user).catch(() => undefined) : undefined;
  const options = [...S3FS_OPTIONS, `fsname=${SOURCE}${id}`, readOnly ? 'ro' : 'rw'];
  if (owner?.uid) options.push(`uid=${owner.uid}`, `gid=${owner.gid}`);
  const command = {
    id,
    cmd: `${TOOLS_DIR}/bin/busybox`,
    args: ['sh', '-c', ENTER_CGROUP, cgroupOf(id), ...toolCommand('s3fs'), id, path, '-o', options.join(',')],
    cwd: '/',
    env: { PATH: '/nonexistent', AWS_ACCESS_KEY_ID: 'none', AWS_SECRET_ACCESS_KEY: 'none', MALLOC_ARENA_MAX: '1' },
    closeStdin: true,
    timeoutMs: START_MS,
  };
  // s3fs is kept out of the process table, so that users do not see it among their processes.
  const starter = new ManagedProcess(command, Buffer.alloc(0), await launch(command), new OutputLog(() => true));
  const { batch, data } = await starter.read(0, START_MS, START_MS);
  starter.output.release();
  starter.disown();
  // s3fs checks the bucket after it has left for the background. The first answer from the mount comes after that.
  if (batch.exit?.exitCode === 0 && (await statfs(path).catch(() => undefined))?.type === FUSE_MAGIC) return;
  const said = data.toString().trim().slice(-SHOWN_CHARS) || 'it ended at once';
  throw new TorporError('invalid_request', `s3fs did not start: ${said}`);
}

export function mount(spec: MountSpec): Promise<void> {
  return changes.run(() =>
    mapErrno(`mount a bucket at ${spec.path}`, async () => {
      if (isLive(spec.id)) return;
      await mountPlaceholder(spec);
      await startS3fs({ ...spec, path: await realpath(spec.path) });
    }),
  );
}

function liveMounts(ids: string[]): Mounted[] {
  return mountTable().filter(({ id, connection }) => connection && ids.includes(id));
}

let uploads: Promise<void> | undefined;

/** Has s3fs upload what has been written to files that are still open. That goes on if it takes longer than `waitMs`. */
export async function uploadOpenFiles({ ids, waitMs }: Calls['uploadOpenFiles']['args']): Promise<void> {
  // One pass at a time, so that a store that is away takes up a single thread.
  uploads ??= syncFiles(filesOpenForWriting(liveMounts(ids).map(({ path }) => path))).finally(() => {
    uploads = undefined;
  });
  await poll(() => uploads === undefined || undefined, { timeoutMs: waitMs });
}

/** s3fs uploads a file inside a FUSE request, so a mount with no request outstanding has nothing left to upload. */
export async function settleMounts({
  ids,
  waitMs,
  findOpen,
}: Calls['settleMounts']['args']): Promise<Calls['settleMounts']['result']> {
  const entries = liveMounts(ids);
  let busy = entries;
  const isIdle = (): true | undefined => {
    busy = busy.filter(({ connection }) =>
      Number(tryRead(() => readFileSync(`${CONNECTIONS_DIR}/${connection}/waiting`, 'utf8'))),
    );
    return busy.length === 0 || undefined;
  };
  const idle = (await poll(isIdle, { timeoutMs: waitMs })) ?? false;
  const files = findOpen ? filesOpenForWriting(entries.map(({ path }) => path)) : [];
  const [open, ...alsoOpen] = files.slice(0, OPEN_FILES_MAX).map(({ target }) => target.slice(0, SHOWN_CHARS));
  return { idle, open, alsoOpen };
}

/** Ends s3fs's connections from before a wake, on which it would wait for minutes. Says whether there are mounts. */
export function wakeMounts(): boolean {
  if (!existsSync(CONNECTIONS_DIR)) return false;
  const ids = [...new Set(mountTable().map(({ id }) => id))];
  for (const pid of ids.flatMap(processesOf)) {
    const process = pidfdOpen(pid, 0);
    for (const { fd, target } of descriptorsOf(pid)) {
      const socket = target.startsWith('socket:') ? pidfdGetFd(process, Number(fd), 0) : -1;
      if (socket < 0) continue;
      shutdown(socket, SHUT_RDWR);
      close(socket);
    }
    close(process);
  }
  return ids.length > 0;
}
