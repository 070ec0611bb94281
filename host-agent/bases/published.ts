// A base's lineage is a hash of all that went into it, so a host can use what any other has left under that name.
import type { Bucket } from '../../shared/aws/bucket.ts';
import { newId } from '../../shared/ids.ts';
import { isName, manifestKey } from '../../shared/snapshots/keys.ts';
import type { SnapshotRef } from '../../shared/snapshots/ref.ts';

/** Marks the snapshot that a build makes for its trial, which has no working set. */
const DRAFT = 'draft';

export function newBuildRefs(lineage: string): { draft: SnapshotRef; base: SnapshotRef } {
  return { draft: `${lineage}/${newId(DRAFT)}`, base: `${lineage}/${newId()}` };
}

/** The oldest, so that hosts come to share one. The collector may be deleting it: pin it before reading it. */
export async function findPublished(bucket: Bucket, lineage: string): Promise<SnapshotRef | undefined> {
  const prefix = manifestKey(`${lineage}/`);
  let oldest: { id: string; modifiedAt: Date } | undefined;
  for await (const { key, modifiedAt } of bucket.list(prefix)) {
    const id = key.slice(prefix.length);
    if (isName(id) && !id.startsWith(DRAFT) && !(oldest && oldest.modifiedAt <= modifiedAt))
      oldest = { id, modifiedAt };
  }
  return oldest && `${lineage}/${oldest.id}`;
}
