import { fetchManifest } from '../../shared/snapshots/fetch-manifest.ts';
import { openFrame } from '../../shared/snapshots/frames.ts';
import { isSharedLineage, packKey } from '../../shared/snapshots/keys.ts';
import { storedBytesOf } from '../../shared/snapshots/packs.ts';
import { lineageOf } from '../../shared/snapshots/ref.ts';
import { PAGE_BYTES } from '../../shared/units.ts';

/** The images of a snapshot that hold `text` in some page, read straight from the bucket. Shared images are not read. */
export async function imagesHolding(bucket, ref, text) {
  const { images } = await fetchManifest(bucket, ref);
  const [packs, frames, found] = [new Map(), new Map(), new Set()];
  for (const [name, image] of Object.entries(images)) {
    for (const { frame, framePage, pages } of image.extents()) {
      if (isSharedLineage(lineageOf(frame.pack))) continue;
      const key = `${frame.pack}@${frame.offset}`;
      if (!packs.has(frame.pack)) packs.set(frame.pack, await bucket.get(packKey(frame.pack)));
      if (!frames.has(key)) frames.set(key, await openFrame(frame, storedBytesOf(frame, packs.get(frame.pack))));
      if (
        frames
          .get(key)
          .subarray(framePage * PAGE_BYTES, (framePage + pages) * PAGE_BYTES)
          .includes(text)
      )
        found.add(name);
    }
  }
  return [...found].sort();
}
