import type { Bucket } from '../shared/aws/bucket.ts';
import type { CacheSettings } from '../shared/protocols/storage/rpc.ts';
import { GIB, MIB, SECOND_MS } from '../shared/units.ts';
import { CacheIndex } from './cache-index.ts';
import { Fetcher } from './fetcher.ts';
import { Filler } from './filler.ts';
import { FrameCache } from './frame-cache.ts';
import { Hedger } from './hedger.ts';
import { ManifestCache } from './manifest-cache.ts';
import { Uploader } from './uploader.ts';

/** What all volumes on a host share: the way from the bucket to local bytes, and back. */
export interface HostCache {
  index: CacheIndex;
  frames: FrameCache;
  manifests: ManifestCache;
  fetcher: Fetcher;
  filler: Filler;
  uploader: Uploader;
  fillDelayMs: number;
}

export async function openHostCache(dir: string, bucket: Bucket, settings: CacheSettings): Promise<HostCache> {
  const { seedDirs, cacheCapBytes = 20 * GIB, fillBytesPerSecond = 64 * MIB, fillDelayMs = 3 * SECOND_MS } = settings;
  const index = new CacheIndex(dir, cacheCapBytes);
  await index.scan();
  const hedger = new Hedger();
  const frames = new FrameCache(index, seedDirs);
  const manifests = new ManifestCache({ index, frames, seedDirs, bucket, hedger });
  const fetcher = new Fetcher(bucket, frames, hedger);
  const filler = new Filler({ index, frames, fetcher, bytesPerSecond: fillBytesPerSecond });
  const uploader = new Uploader({ bucket, index, frames, manifests });
  return { index, frames, manifests, fetcher, filler, uploader, fillDelayMs };
}
