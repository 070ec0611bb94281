// The collector compacts packs only for sandboxes at rest. One that runs for weeks leaves a pack with every autosave,
// and a single page that never changes again would keep that whole pack. So an autosave also copies the live pages of
// the sparsest packs, which then become garbage.
import type { PackRef } from '../shared/snapshots/keys.ts';
import type { Manifest } from '../shared/snapshots/manifest.ts';
import type { ImageName } from '../shared/snapshots/manifest-layout.ts';
import { PageSet } from '../shared/snapshots/page-set.ts';
import { lineageOf } from '../shared/snapshots/ref.ts';
import { MIB, PAGE_BYTES } from '../shared/units.ts';

const SPARSE_BELOW_SHARE = 0.25;
const CARRIED_PAGES_MAX = (4 * MIB) / PAGE_BYTES;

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
