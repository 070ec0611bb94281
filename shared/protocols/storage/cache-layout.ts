// A host's cache and the seed folders are laid out alike. Nothing in either is believed before its checksum is.
import { join } from 'node:path';
import type { PackRef } from '../../snapshots/keys.ts';
import { lineageOf, type SnapshotRef, snapshotIdOf } from '../../snapshots/ref.ts';

/** `raw` has packs decompressed. Only seeds have `packs`, which are as in the bucket. */
export type EntryKind = 'manifests' | 'raw' | 'packs';

/** A folder that has the version in its name, so that another layout is never misread. */
export function layoutRoot(dir: string): string {
  return join(dir, 'v1');
}

export function entryFolder(dir: string, lineage: string, kind: EntryKind): string {
  return join(layoutRoot(dir), lineage, kind);
}

export function entryPath(dir: string, kind: EntryKind, ref: SnapshotRef | PackRef): string {
  return join(entryFolder(dir, lineageOf(ref), kind), snapshotIdOf(ref));
}
