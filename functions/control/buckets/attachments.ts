import { createHash } from 'node:crypto';
import { invalid, TorporError } from '../../../shared/errors.ts';
import { isEndingOrEnded, isStarting } from '../../../shared/lifecycle.ts';
import { LIFECYCLE_WAIT_MS } from '../../../shared/limits.ts';
import { MOUNTS_MAX } from '../../../shared/protocols/guest/protocol.ts';
import {
  type AttachmentEntry,
  attachmentKey,
  type DiskItem,
  disksOf,
  type Mount,
} from '../../../shared/store/disks.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { hasUnsavedWork, stateOf } from '../../../shared/store/sandbox-state.ts';
import { orderSandbox } from '../../../shared/store/sandboxes.ts';
import { Undo } from '../../../shared/undo.ts';
import type { AttachDisk, AttachmentView, Detached } from '../../../shared/wire/disks.ts';
import type { Caller } from '../caller.ts';
import { askHost } from '../guest/host-call.ts';
import { putInForce } from '../network/in-force.ts';
import { ownSandbox, started, watch, wrongState } from '../sandboxes/lookup.ts';
import { folderOf, ownDisk } from './disks.ts';
import { hasDisk, holdDisks, removeEntry, writeEntry } from './entries.ts';

function mountOf(disk: DiskItem, { mount_path, sub_path, read_only }: AttachDisk): Mount {
  const settings = { ...folderOf(disk, sub_path), mount_path, read_only: read_only ?? false };
  const identity = JSON.stringify([settings.disk_id, settings.prefix, mount_path, settings.read_only]);
  return {
    ...settings,
    id: createHash('sha256').update(identity).digest('hex').slice(0, 20),
    sub_path: sub_path || undefined,
  };
}

/** A mount inside another would need a folder in that one's bucket, and would go with it. */
function overlap(mounts: Mount[], { mount_path }: Mount): Mount | undefined {
  const holds = (outer: string, inner: string): boolean => `${inner}/`.startsWith(`${outer}/`);
  return mounts.find((other) => holds(other.mount_path, mount_path) || holds(mount_path, other.mount_path));
}

/** The mounts of a new sandbox. A fork has its source's unless it is given a list. */
export async function mountsOf(
  caller: Caller,
  requests: AttachDisk[] | null | undefined,
  source?: SandboxItem,
): Promise<Mount[] | undefined> {
  if (!requests) return source?.mounts?.map((mount) => ({ ...mount, outcome: undefined }));
  const mounts: Mount[] = [];
  for (const [index, request] of requests.entries()) {
    const mount = mountOf(await ownDisk(caller, request.disk_id), request);
    const other = overlap(mounts, mount);
    if (other) throw invalid(`disks.${index}.mount_path`, `repeats or overlaps ${other.mount_path}`);
    mounts.push(mount);
  }
  return mounts;
}

function attachmentView(sandbox: SandboxItem, mount: Mount, { config }: DiskItem): AttachmentView {
  const { disk_id, name, mount_path, sub_path, read_only } = mount;
  const outcome = sandbox.status === 'running' ? mount.outcome : undefined;
  const mount_status = outcome ? (outcome.error ? 'error' : 'mounted') : 'pending';
  return {
    disk_id,
    name,
    kind: 's3',
    config,
    mount_path,
    sub_path,
    read_only,
    mount_status,
    mount_error: outcome?.error,
  };
}

export async function attachmentsOf({ table }: Caller, sandbox: SandboxItem): Promise<AttachmentView[]> {
  if (!sandbox.mounts?.length || isEndingOrEnded(sandbox.status)) return [];
  const disks = await disksOf(table, sandbox.account_id);
  return sandbox.mounts.flatMap((mount) =>
    disks.filter(({ id }) => id === mount.disk_id).map((disk) => attachmentView(sandbox, mount, disk)),
  );
}

export async function attach(caller: Caller, seen: SandboxItem, request: AttachDisk): Promise<AttachmentView> {
  const disk = await ownDisk(caller, request.disk_id);
  const mount = mountOf(disk, request);
  const { item } = await Undo.onFailure(async (undo) => {
    await holdDisks(caller, undo, [mount], [seen.id]);
    return orderSandbox(caller, seen, (newest) => {
      const { mounts = [], status } = newest;
      if (isEndingOrEnded(status)) throw wrongState(newest, 'attach a disk');
      const same = mounts.find(({ id }) => id === mount.id);
      // Repeating an attach that failed has it tried again at once.
      if (same)
        return same.outcome?.error ? { mounts: mounts.map((each) => (each === same ? mount : each)) } : undefined;
      const other = overlap(mounts, mount);
      if (other)
        throw new TorporError('conflict', `The disk ${other.name} is attached at ${other.mount_path} already.`);
      if (mounts.length >= MOUNTS_MAX)
        throw new TorporError('conflict', `A sandbox may have ${MOUNTS_MAX} attachments.`);
      return { mounts: [...mounts, mount] };
    });
  });
  // A detach of the same disk from another path may have taken the entry for its own.
  await writeEntry(caller, disk.id, seen.id);

  const stored = ({ mounts }: SandboxItem): Mount | undefined => mounts?.find(({ id }) => id === mount.id);
  const outcome = await watch(caller, item, (newest) =>
    newest.status === 'running' ? !stored(newest) || !!stored(newest)?.outcome : !isStarting(newest.status),
  );
  return attachmentView(outcome, stored(outcome) ?? mount, disk);
}

/** A guest that is not running cannot be asked, so this goes by what its pause found. */
async function unflushed(caller: Caller, seen: SandboxItem, mount: Mount, force: boolean): Promise<string | undefined> {
  const isFlushing = (item: SandboxItem): boolean =>
    item.status === 'pausing' && hasUnsavedWork(stateOf(item)) && !item.frozen;
  const item = await watch(caller, seen, (newest) => !isFlushing(newest));
  if (isFlushing(item) || item.status === 'running' || isStarting(item.status)) {
    const problem = 'The sandbox is changing state, so the mount was not flushed.';
    if (force) return problem;
    throw new TorporError('unavailable', `${problem} It stays attached. Try again.`);
  }
  // One that failed while it ran has left its last pause behind.
  const problem = item.status === 'error' && hasUnsavedWork(stateOf(item)) ? undefined : item.unflushed?.[mount.id];
  if (!problem || force) return problem;
  throw new TorporError('conflict', `${problem} The disk stays attached. Resume the sandbox first, or use force.`);
}

async function flush(caller: Caller, item: SandboxItem, mount: Mount, force: boolean): Promise<string | undefined> {
  const { id, host_id, status } = item;
  if (status !== 'running') return unflushed(caller, item, mount, force);
  const flushed = await askHost(caller, item, 'flushMount', { mountId: mount.id, force });
  if (flushed) return flushed.problem;
  const newest = await ownSandbox(caller, id);
  if (newest.status !== 'running') return unflushed(caller, newest, mount, force);
  const problem = `Host ${host_id} is not serving the sandbox, so the mount was not flushed.`;
  if (force) return problem;
  throw new TorporError('unavailable', `${problem} It stays attached.`);
}

export async function detach(
  caller: Caller,
  seen: SandboxItem,
  { ref, mount_path, force = false }: { ref: string; mount_path: string; force?: boolean },
): Promise<Detached> {
  const sandbox = await started(caller, seen, LIFECYCLE_WAIT_MS);
  const mount = sandbox.mounts?.find(
    (each) => each.mount_path === mount_path && [each.disk_id, each.name].includes(ref),
  );
  if (!mount || isEndingOrEnded(sandbox.status))
    throw new TorporError('not_found', 'That disk is not attached at that path.');
  const entry = await caller.table.get<AttachmentEntry>(attachmentKey(mount.disk_id, sandbox.id));
  const flush_error = await flush(caller, sandbox, mount, force);
  const { item } = await orderSandbox(caller, sandbox, ({ mounts }) => ({
    mounts: mounts?.filter(({ id }) => id !== mount.id),
  }));
  await putInForce(caller, item);
  if (entry && !hasDisk(item, mount.disk_id)) await removeEntry(caller, entry);
  return { detached: true, flush_error };
}
