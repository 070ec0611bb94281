import type { Bucket } from '../aws/bucket.ts';
import { hasCode, messageOf, TorporError } from '../errors.ts';
import { manifestKey } from './keys.ts';
import { Manifest } from './manifest.ts';
import type { SnapshotRef } from './ref.ts';

/** A download can be corrupted in transit, so damage is reported only after this many attempts. */
export const DAMAGE_ATTEMPTS = 3;

/** Throws `snapshot_damaged` when the manifest is broken, and `unavailable` when the bucket is. */
export async function findManifest(bucket: Pick<Bucket, 'get'>, ref: SnapshotRef): Promise<Manifest | undefined> {
  for (let attempt = 1; ; attempt++) {
    const bytes = await bucket.get(manifestKey(ref)).catch((cause: unknown) => {
      const message = `Could not fetch snapshot ${ref} from the bucket: ${messageOf(cause)}`;
      throw new TorporError('unavailable', message, {}, { cause });
    });
    try {
      return bytes && new Manifest(ref, bytes);
    } catch (error) {
      if (attempt === DAMAGE_ATTEMPTS || !hasCode(error, 'snapshot_damaged')) throw error;
    }
  }
}

/** The same, for a manifest that has to be there. */
export async function fetchManifest(bucket: Pick<Bucket, 'get'>, ref: SnapshotRef): Promise<Manifest> {
  const manifest = await findManifest(bucket, ref);
  if (!manifest) throw new TorporError('snapshot_damaged', `The manifest of snapshot ${ref} is not in the bucket.`);
  return manifest;
}
