// The collector compacts packs only for sandboxes at rest. One that runs for weeks leaves a pack with every autosave,
// and a single page that never changes again would keep that whole pack. So an autosave also copies the live pages of
// the sparsest packs, which then become garbage.
import { frameKey } from '../shared/snapshots/frames.ts';
import type { PackRef } from '../shared/snapshots/keys.ts';
import type { Image, Manifest } from '../shared/snapshots/manifest.ts';
import type { ImageName } from '../shared/snapshots/manifest-layout.ts';
import { type PageRange, PageSet } from '../shared/snapshots/page-set.ts';
import { lineageOf } from '../shared/snapshots/ref.ts';
import { MIB, PAGE_BYTES } from '../shared/units.ts';

const SPARSE_BELOW_SHARE = 0.25;
const CARRIED_PAGES_MAX = (4 * MIB) / PAGE_BYTES;
const STRANDED_PAGES_MAX = (64 * MIB) / PAGE_BYTES;

type Carried = Record<Exclude<ImageName, 'state'>, PageSet>;

/** The pages that `manifest` still needs from the packs of `lineage` that have the least live data. */
export function pagesToCompact(manifest: Manifest, lineage: string): Carried {
  const names = ['memory', 'disk'] as const;
  // A manifest does not say how large a pack is, but it is at least as large as the last frame that is cited.
  const packs = new Map<PackRef, { live: number; known: number }>();
  for (const name of names) {
    for (const { pages, frame } of manifest.images[name]?.extents() ?? []) {
      if (lineageOf(frame.pack) !== lineage) continue;
      const { live = 0, known = 0 } = packs.get(frame.pack) ?? {};
      packs.set(frame.pack, { live: live + pages, known: Math.max(known, frame.rawPage + frame.pages) });
    }
  }

  const sparse = [...packs].filter(([, { live, known }]) => live < known * SPARSE_BELOW_SHARE);
  const chosen = new Set<PackRef>();
  let room = CARRIED_PAGES_MAX;
  for (const [pack, { live }] of sparse.sort(([, a], [, b]) => a.live / a.known - b.live / b.known)) {
    if (live > room) continue;
    chosen.add(pack);
    room -= live;
  }

  const carried = { memory: new PageSet(), disk: new PageSet() };
  for (const name of chosen.size > 0 ? names : []) {
    for (const { page, pages, frame } of manifest.images[name]?.extents() ?? []) {
      if (chosen.has(frame.pack)) carried[name].add(page, page + pages);
    }
  }
  return carried;
}

/**
 * The few pages that would be left of frames of `lineage` which `holes` have largely emptied. Each would keep a whole
 * frame of deleted data in the bucket, and have it fetched.
 */
export function pagesBesideHoles(image: Image, lineage: string, holes: PageSet, written: PageSet): PageSet {
  const holed = new Map<string, { room: number; left: PageRange[] }>();
  for (const frame of image.framesIn(holes.runs(0, Math.ceil(image.bytes / PAGE_BYTES)))) {
    if (lineageOf(frame.pack) === lineage)
      holed.set(frameKey(frame), { room: frame.pages * SPARSE_BELOW_SHARE, left: [] });
  }
  const stranded = new PageSet();
  if (holed.size === 0) return stranded;
  const replaced = PageSet.union([holes, written]);
  for (const { page, pages, frame } of image.extents())
    holed.get(frameKey(frame))?.left.push(...replaced.gaps(page, page + pages));

  let total = 0;
  for (const { room, left } of holed.values()) {
    const pages = left.reduce((sum, [start, end]) => sum + end - start, 0);
    if (pages > room || total + pages > STRANDED_PAGES_MAX) continue;
    total += pages;
    for (const range of left) stranded.add(...range);
  }
  return stranded;
}
