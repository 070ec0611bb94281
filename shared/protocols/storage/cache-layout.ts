// A host's cache and the seed folders are laid out alike. Nothing in either is believed before its checksum is.
import { join } from 'node:path';
import type { PackRef } from '../../snapshots/keys.ts';
import { lineageOf, type SnapshotRef, snapshotIdOf } from '../../snapshots/ref.ts';

/** `raw` has packs decompressed. Only seeds have `packs`, which are as in the bucket. */
export type Shelf = 'manifests' | 'raw' | 'packs';

/** A folder that has the version in its name, so that another layout is never misread. */
export function layoutRoot(dir: string): string {
  return join(dir, 'v1');
}

export function shelfPath(dir: string, lineage: string, shelf: Shelf): string {
  return join(layoutRoot(dir), lineage, shelf);
}

export function shelvedPath(dir: string, shelf: Shelf, ref: SnapshotRef | PackRef): string {
  return join(shelfPath(dir, lineageOf(ref), shelf), snapshotIdOf(ref));
}
