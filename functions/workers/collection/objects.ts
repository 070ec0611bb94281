import type { Bucket, StoredObject } from '../../../shared/aws/bucket.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { isName, lineagePrefix } from '../../../shared/snapshots/keys.ts';
import type { SnapshotRef } from '../../../shared/snapshots/ref.ts';

export interface Store {
  table: Table;
  bucket: Bucket;
}

/** A manifest or a pack in the bucket. Keys of any other form are not Torpor's, and are never touched. */
export interface LineageObject extends StoredObject {
  kind: 'manifests' | 'packs';
  ref: SnapshotRef;
}

export interface Amount {
  objects: number;
  bytes: number;
}

export const NOTHING: Amount = { objects: 0, bytes: 0 };

const ALL_LINEAGES = 'lineages/';

export function amountOf(objects: readonly StoredObject[]): Amount {
  return { objects: objects.length, bytes: objects.reduce((sum, { bytes }) => sum + bytes, 0) };
}

export function addAmounts(a: Amount, b: Amount): Amount {
  return { objects: a.objects + b.objects, bytes: a.bytes + b.bytes };
}

/** The lineages whose names start with `namePrefix`, in key order and each with its objects, from one listing. */
export async function* listLineages(
  bucket: Bucket,
  namePrefix = '',
  after?: string,
): AsyncGenerator<{ lineage: string; objects: LineageObject[] }> {
  let group: { lineage: string; objects: LineageObject[] } | undefined;
  // `~` sorts after every key of that lineage.
  for await (const object of bucket.list(ALL_LINEAGES + namePrefix, undefined, after && `${lineagePrefix(after)}~`)) {
    const [, lineage = '', kind, name = '', ...rest] = object.key.split('/');
    if ((kind !== 'manifests' && kind !== 'packs') || !isName(lineage) || !isName(name) || rest.length > 0) continue;
    if (group?.lineage !== lineage) {
      if (group) yield group;
      group = { lineage, objects: [] };
    }
    group.objects.push({ ...object, kind, ref: `${lineage}/${name}` });
  }
  if (group) yield group;
}

export async function objectsOf(bucket: Bucket, lineage: string): Promise<LineageObject[]> {
  for await (const { objects } of listLineages(bucket, `${lineage}/`)) return objects;
  return [];
}

export async function hasObjects(bucket: Bucket, lineage: string): Promise<boolean> {
  for await (const _ of bucket.list(lineagePrefix(lineage), 1)) return true;
  return false;
}
