// A host's cache follows the bucket: what the collector has deleted there goes here too. The cache never has the only
// copy of anything, and the storage server keeps whatever a volume or an upload is using.
import type { Bucket } from '../shared/aws/bucket.ts';
import { integerSetting } from '../shared/config.ts';
import type { Storage } from '../shared/protocols/storage/storage.ts';
import { lineagePrefix, manifestKey, packKey } from '../shared/snapshots/keys.ts';
import type { SnapshotRef } from '../shared/snapshots/ref.ts';
import { SECOND_MS } from '../shared/units.ts';

export const EVICT_EVERY_MS = Math.max(1, integerSetting('TORPOR_HOST_EVICT_EVERY_SECONDS', 300)) * SECOND_MS;

export async function evictCollected(
  { storage }: { storage: Pick<Storage, 'cachedLineages' | 'cachedIn' | 'evict'> },
  bucket: Bucket,
): Promise<void> {
  for (const lineage of await storage.cachedLineages()) {
    // The cache is read first, so that a pause which ends during the listing keeps its bytes for the resume.
    const cached = (await storage.cachedIn(lineage)) as SnapshotRef[];
    const stored = new Set<string>();
    for await (const { key } of bucket.list(lineagePrefix(lineage))) stored.add(key);
    const collected = cached.filter((ref) => !stored.has(packKey(ref)) && !stored.has(manifestKey(ref)));
    if (collected.length > 0) await storage.evict(lineage, collected);
  }
}
