// No living sandbox has a deleted disk attached. An attach writes its entry and then reads the disk; a delete marks the
// disk and then reads the entries. So one sees the other, and an attach that sees the mark fails the delete.
import { mapLimit } from '../../../shared/async.ts';
import { TorporError } from '../../../shared/errors.ts';
import { isFinal } from '../../../shared/lifecycle.ts';
import { ABANDONED_AFTER_MS } from '../../../shared/limits.ts';
import {
  type AttachmentEntry,
  attachmentKey,
  type DiskItem,
  getDisk,
  type Mount,
} from '../../../shared/store/disks.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import type { Undo } from '../../../shared/undo.ts';
import type { Caller } from '../caller.ts';
import { WRITES_AT_ONCE } from '../sandboxes/checkpoint-pins.ts';
import { watch } from '../sandboxes/lookup.ts';
import { noSuchDisk } from './disks.ts';

export function hasDisk(sandbox: SandboxItem | undefined, diskId: string): boolean {
  return sandbox?.mounts?.some(({ disk_id }) => disk_id === diskId) ?? false;
}

export async function writeEntry({ table }: Caller, diskId: string, sandboxId: string): Promise<AttachmentEntry> {
  const entry = { ...attachmentKey(diskId, sandboxId), at: Date.now() };
  await table.put(entry);
  return entry;
}

/** An entry that was rewritten since it was read belongs to a newer attach, and stays. */
export async function removeEntry({ table }: Caller, entry: AttachmentEntry): Promise<void> {
  await table.delete(entry, { condition: '#at = :at', values: { ':at': entry.at } });
}

function mark({ table }: Caller, seen: DiskItem, deleting: true | undefined): Promise<DiskItem> {
  return table.change(seen, (newest) => {
    if (newest.id !== seen.id) throw noSuchDisk();
    return newest.deleting === deleting ? undefined : { ...newest, deleting };
  });
}

/** Call this before storing the mounts on the sandboxes, so that the disks cannot be deleted meanwhile. */
export async function holdDisks(caller: Caller, undo: Undo, mounts: Mount[], sandboxIds: string[]): Promise<void> {
  for (const mount of new Map(mounts.map((each) => [each.disk_id, each])).values()) {
    await mapLimit(sandboxIds, WRITES_AT_ONCE, async (id) => {
      const entry = await writeEntry(caller, mount.disk_id, id);
      // The failure may come after the item was written.
      undo.add(async () => hasDisk(await getSandbox(caller.table, id), mount.disk_id) || removeEntry(caller, entry));
    });
    const disk = await getDisk(caller.table, caller.actor.account_id, mount);
    if (!disk) throw noSuchDisk();
    await mark(caller, disk, undefined);
  }
}

async function isInUse(caller: Caller, diskId: string, entry: AttachmentEntry): Promise<boolean> {
  let sandbox = await getSandbox(caller.table, entry.sk);
  // Its last flush still needs the disk.
  if (sandbox?.status === 'destroying') sandbox = await watch(caller, sandbox, ({ status }) => isFinal(status));
  if (sandbox && isFinal(sandbox.status)) return false;
  return hasDisk(sandbox, diskId) || Date.now() - entry.at < ABANDONED_AFTER_MS;
}

export async function deleteDisk(caller: Caller, seen: DiskItem): Promise<void> {
  const disk = await mark(caller, seen, true);
  for await (const entry of caller.table.query<AttachmentEntry>({ partition: attachmentKey(disk.id, '').pk })) {
    if (await isInUse(caller, disk.id, entry)) {
      const message = `The disk is attached to ${entry.sk}. Detach it from every sandbox first.`;
      throw new TorporError('conflict', message, { sandbox_id: entry.sk });
    }
    await removeEntry(caller, entry);
  }
  const values = { ':id': disk.id, ':generation': disk.generation };
  if (!(await caller.table.delete(disk, { condition: '#id = :id AND #generation = :generation', values }))) {
    throw new TorporError('conflict', 'The disk changed while it was being deleted. Try again.');
  }
}
