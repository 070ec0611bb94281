import type { Bucket } from '../shared/aws/bucket.ts';
import type { CacheSettings } from '../shared/protocols/storage/rpc.ts';
import { perCore } from '../shared/system/cores.ts';
import { GIB, MIB, SECOND_MS } from '../shared/units.ts';
import { BackgroundFiller } from './background-filler.ts';
import { CacheIndex } from './cache-index.ts';
import { Fetcher } from './fetcher.ts';
import { FrameCache } from './frame-cache.ts';
import { ManifestCache } from './manifest-cache.ts';
import { RequestHedger } from './request-hedger.ts';
import { Uploader } from './uploader.ts';

const FILL_BYTES_PER_SECOND = perCore(16, 32, 512) * MIB;

/** The caches, the fetcher and the uploader that all volumes on a host share. */
export interface HostCache {
  index: CacheIndex;
  frames: FrameCache;
  manifests: ManifestCache;
  fetcher: Fetcher;
  filler: BackgroundFiller;
  uploader: Uploader;
  fillDelayMs: number;
}

export async function openHostCache(dir: string, bucket: Bucket, settings: CacheSettings): Promise<HostCache> {
  const {
    seedDirs,
    cacheCapBytes = 20 * GIB,
    fillBytesPerSecond = FILL_BYTES_PER_SECOND,
    fillDelayMs = 3 * SECOND_MS,
  } = settings;
  const index = new CacheIndex(dir, cacheCapBytes);
  await index.scan();
  const hedger = new RequestHedger();
  const frames = new FrameCache(index, seedDirs);
  const manifests = new ManifestCache({ index, frames, seedDirs, bucket, hedger });
  const fetcher = new Fetcher(bucket, frames, hedger);
  const filler = new BackgroundFiller({ index, frames, fetcher, bytesPerSecond: fillBytesPerSecond });
  const uploader = await Uploader.open({ bucket, index, frames, manifests });
  return { index, frames, manifests, fetcher, filler, uploader, fillDelayMs };
}
