// Works out how a capture's images differ from those of the committed snapshot.
import { PageSet } from '../shared/snapshots/page-set.ts';
import type { ImageChange, ReadAt } from '../shared/snapshots/snapshot-writer.ts';
import type { SealedCapture } from './captures.ts';
import { pagesBesideHoles } from './compaction.ts';
import { findFreePages } from './free-pages.ts';
import type { ImageReader } from './image-reader.ts';
import { type Layer, type Overlay, readThrough } from './layer.ts';

export interface Committed {
  /** Absent for the memory of a guest that was booted. */
  before: ImageReader | undefined;
  lineage: string;
  /** Unchanged pages to store anew, as far as that needs no download. */
  sparse: PageSet | undefined;
}

export type Changes = Pick<ImageChange, 'before' | 'pages' | 'holes' | 'carried' | 'read'> & {
  /** The changed pages that the guest still needs. */
  written: PageSet;
};

const readNothing: ReadAt = () =>
  Promise.reject(new Error('An upload reads only pages that were written or are carried.'));

function pagesIn(overlays: readonly Overlay[]): PageSet {
  return PageSet.union(overlays.map((overlay) => overlay.pages));
}

function changesIn(overlays: readonly Overlay[], holes: PageSet, { before, lineage, sparse }: Committed): Changes {
  const written = pagesIn(overlays).without(holes);
  const stranded = before && pagesBesideHoles(before.image, lineage, holes, written);
  const wanted = PageSet.union([stranded ?? [], sparse ?? []].flat()).without(holes);
  const carried = PageSet.of([...wanted.runs()].filter((run) => before?.isLocal(run)));
  const beneath: ReadAt = before ? (offset, into) => before.read(offset, into) : readNothing;
  const read: ReadAt = (offset, into) => readThrough(overlays, beneath, offset, into);
  return { before, written, pages: PageSet.union([written, carried]), holes, carried, read };
}

/** `captures` are the uncommitted ones up to the one that is uploaded. They are all of one boot. */
export async function memoryChanges(captures: SealedCapture[], bytes: number, committed: Committed): Promise<Changes> {
  const map = captures.findLast(({ record }) => record.free?.memoryMap)?.record.free?.memoryMap;
  const read: ReadAt = (offset, into) => readThrough(captures, readNothing, offset, into);
  const holes = map ? await findFreePages(map, { pages: pagesIn(captures), read, bytes }) : new PageSet();
  return changesIn(captures, holes, committed);
}

export function diskChanges(captures: SealedCapture[], layers: Layer[], committed: Committed): Changes {
  const stillFree = captures.map(({ record: { free, lastLayer } }) =>
    PageSet.of(free?.diskPages ?? []).without(pagesIn(layers.filter((layer) => layer.number > lastLayer))),
  );
  return changesIn(layers, PageSet.union(stillFree), committed);
}
