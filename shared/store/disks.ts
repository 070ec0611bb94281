// A disk's item is keyed by its account and name, which makes the name unique without a second write.
import type { Generational, Key, Table } from '../aws/table.ts';
import type { DiskConfig } from '../wire/disks.ts';

export interface DiskItem extends Generational {
  id: string;
  account_id: string;
  name: string;
  config: DiskConfig;
  sub_path?: string;
  /** The store is on the machine itself, and its operator registered it. */
  local?: boolean;
  /** It has one of these two. The keys are `StoreKeys` in JSON, sealed under the disk's id. */
  sealed_keys?: string;
  role_arn?: string;
  /** A delete is looking for attachments. Whoever attaches it takes this away, which fails that delete. */
  deleting?: boolean;
  created_at: number;
  rotated_at?: number;
}

/** A folder of a disk. */
export interface DiskFolder {
  disk_id: string;
  name: string;
  /** Empty, or else ends in a slash. It begins with the disk's own `sub_path`. */
  prefix: string;
}

export interface Mount extends DiskFolder {
  /** A hash of the other settings, which tells whether a mount in a restored guest is still the one that is wanted. */
  id: string;
  mount_path: string;
  sub_path?: string;
  read_only: boolean;
  /** As its owner last found it. Absent while it is being mounted. */
  outcome?: { error?: string };
}

/** What a sandbox's item says about buckets. */
export interface Mounts {
  mounts?: Mount[];
  /** What the flush before its last pause, reboot or destruction left out of a bucket. */
  flush_problem?: string;
  /** By mount id, why its memory may hold writes that the bucket lacks, as of its last flush. */
  unflushed?: Record<string, string>;
}

/** Says that a sandbox may have a disk attached. It is written before the attachment, and removed after it. */
export interface AttachmentEntry extends Key {
  at: number;
}

export const DISKS_PER_ACCOUNT_MAX = 100;

export function diskKey(accountId: string, name: string): Key {
  return { pk: `DISKS#${accountId}`, sk: name };
}

export function attachmentKey(diskId: string, sandboxId: string): Key {
  return { pk: `ATTACHED#${diskId}`, sk: sandboxId };
}

/** In order of name. */
export function disksOf(table: Table, accountId: string): Promise<DiskItem[]> {
  return table.collect<DiskItem>({ partition: diskKey(accountId, '').pk });
}

/** Gives `undefined` if it was deleted, even if another has its name now. */
export async function getDisk(
  table: Table,
  accountId: string,
  { disk_id, name }: Pick<DiskFolder, 'disk_id' | 'name'>,
): Promise<DiskItem | undefined> {
  const disk = await table.get<DiskItem>(diskKey(accountId, name));
  return disk?.id === disk_id ? disk : undefined;
}

/** For a sandbox that is gone. */
export async function releaseDisks(table: Table, { id, mounts = [] }: Mounts & { id: string }): Promise<void> {
  const diskIds = new Set(mounts.map(({ disk_id }) => disk_id));
  await Promise.all([...diskIds].map((diskId) => table.delete(attachmentKey(diskId, id))));
}
