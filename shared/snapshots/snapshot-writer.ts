import { setImmediate as yieldToServing } from 'node:timers/promises';
import { sleep } from '../async.ts';
import { InFlight } from '../serial.ts';
import { perCore } from '../system/cores.ts';
import { PAGE_BYTES } from '../units.ts';
import { compressFrame, type Frame, type LooseFrame, MAX_FRAME_PAGES } from './frames.ts';
import type { Image, Manifest } from './manifest.ts';
import { encodeManifest, type ManifestDraft } from './manifest-encoder.ts';
import type { Extent, HotRun, ImageName } from './manifest-layout.ts';
import type { PackWriter } from './packs.ts';
import { cutRanges, type PageRange, PageSet } from './page-set.ts';
import type { Assets, SnapshotRef } from './ref.ts';
import { rangesOf, type WorkingSetPart } from './working-set.ts';

/** A fault wants few pages, and a disk read many. */
const FRAME_PAGES: Record<ImageName, number> = { memory: 32, disk: MAX_FRAME_PAGES, state: MAX_FRAME_PAGES };
const BATCH_PAGES = 256;
const FRAMES_AT_ONCE = perCore(1, 4, 16);
/** About what it takes to hash, sign and send a pack. */
const PACK_HEAD_START_MS = 25;
const ZERO_PAGE = Buffer.alloc(PAGE_BYTES);

/** An image of the snapshot before, as far as this host has it. */
interface EarlierImage {
  readonly image: Image;
  /** Fills `into` without fetching anything, and gives the pages that it could not fill. */
  readLocal(offset: number, into: Buffer): Promise<PageRange[]>;
}

/** How one image differs from the snapshot before. */
export interface ImageChange {
  name: ImageName;
  bytes: number;
  /** Where every page outside `pages` comes from. Without it they are zeros. */
  before?: EarlierImage;
  /** The pages that may have changed. */
  pages: PageSet;
  /** Pages outside `pages` that the guest no longer needs. They become zeros, which are not stored. */
  holes?: PageSet;
  /** Those of `pages` that are stored anew even if they have not. */
  carried?: PageSet;
  read: ReadAt;
  /** Looks for a page with these bytes in a frame that the snapshot may cite. */
  findCopy?(data: Buffer): Promise<Extent | undefined> | undefined;
  workingSet: HotRun[];
}

export interface SnapshotPlan {
  ref: SnapshotRef;
  assets?: Assets;
  /** Packs follow this order, with all the working sets first. */
  images: ImageChange[];
  packs: PackWriter;
  /** Is handed each new frame with its pages, which it may use until it settles. */
  keep(frame: Frame, raw: Buffer): Promise<void>;
  signal?: AbortSignal;
}

interface Outcome {
  /** Pages that no longer come from the snapshot before. */
  replaced: PageSet;
  extents: Extent[];
}

interface OpenFrame {
  outcome: Outcome;
  buffer: Buffer;
  pages: number;
  pieces: Omit<Extent, 'frame'>[];
}

/** Stores the changed pages in packs, and gives the manifest for the caller to store. It downloads nothing. */
export function writeSnapshot(plan: SnapshotPlan): Promise<Manifest> {
  return new SnapshotWriter(plan).write();
}

class SnapshotWriter {
  readonly #plan: SnapshotPlan;
  readonly #now = Buffer.allocUnsafeSlow(BATCH_PAGES * PAGE_BYTES);
  readonly #before = Buffer.allocUnsafeSlow(BATCH_PAGES * PAGE_BYTES);
  readonly #spareBuffers: Buffer[] = [];
  readonly #compressing: { open: OpenFrame; loose: Promise<LooseFrame> }[] = [];
  readonly #background = new InFlight();
  #open: OpenFrame | undefined;

  constructor(plan: SnapshotPlan) {
    this.#plan = plan;
  }

  async write(): Promise<Manifest> {
    const { ref, assets, images, packs } = this.#plan;
    const work = images.map((change) => ({
      change,
      parts: partsOf(change),
      outcome: { replaced: PageSet.union(change.holes ? [change.holes] : []), extents: [] },
    }));
    for (const part of ['recorded', 'predicted', 'rest'] as const) {
      for (const { change, parts, outcome } of work) {
        for (const batch of cutRanges(parts[part], BATCH_PAGES)) await this.#take(change, outcome, batch);
        await this.#closeFrame();
      }
    }
    while (this.#compressing.length > 0) await this.#placeOldest();
    const stored = this.#background.track(packs.finish());
    // The last pack sets off first, and travels while the manifest is encoded.
    await Promise.race([stored, sleep(PACK_HEAD_START_MS)]);
    const drafts: ManifestDraft['images'] = {};
    for (const { change, outcome } of work) {
      drafts[change.name] = { bytes: change.bytes, extents: merge(change, outcome), workingSet: change.workingSet };
    }
    const manifest = encodeManifest(ref, { assets, images: drafts });
    await stored;
    return manifest;
  }

  async #take(change: ImageChange, outcome: Outcome, [start, end]: PageRange): Promise<void> {
    await yieldToServing();
    this.#plan.signal?.throwIfAborted();
    const now = this.#now.subarray(0, (end - start) * PAGE_BYTES);
    const before = this.#before.subarray(0, now.length);
    await change.read(start * PAGE_BYTES, now);
    const unknown = (await change.before?.readLocal(start * PAGE_BYTES, before)) ?? [[start, end]];
    for (let page = start; page < end; page++) {
      const at = (page - start) * PAGE_BYTES;
      const data = now.subarray(at, at + PAGE_BYTES);
      const isKnown = !unknown.some(([from, to]) => page >= from && page < to);
      if (isKnown && !change.carried?.has(page) && data.compare(before, at, at + PAGE_BYTES) === 0) continue;
      outcome.replaced.add(page, page + 1);
      if (data.equals(ZERO_PAGE)) continue;
      const finding = change.findCopy?.(data);
      const copy = finding && (await finding);
      if (copy) cite(outcome, page, copy);
      else if (this.#append(outcome, page, data) === FRAME_PAGES[change.name]) await this.#closeFrame();
    }
  }

  /** Gives the number of pages in the open frame. */
  #append(outcome: Outcome, page: number, data: Buffer): number {
    this.#open ??= {
      outcome,
      buffer: this.#spareBuffers.pop() ?? Buffer.allocUnsafeSlow(MAX_FRAME_PAGES * PAGE_BYTES),
      pages: 0,
      pieces: [],
    };
    const open = this.#open;
    const last = open.pieces.at(-1);
    if (last && last.page + last.pages === page) last.pages++;
    else open.pieces.push({ page, pages: 1, framePage: open.pages });
    open.buffer.set(data, open.pages * PAGE_BYTES);
    return ++open.pages;
  }

  async #closeFrame(): Promise<void> {
    const open = this.#open;
    if (!open) return;
    this.#open = undefined;
    const loose = this.#background.track(compressFrame(open.buffer.subarray(0, open.pages * PAGE_BYTES)));
    this.#compressing.push({ open, loose });
    if (this.#compressing.length >= FRAMES_AT_ONCE) await this.#placeOldest();
  }

  async #placeOldest(): Promise<void> {
    const oldest = this.#compressing.shift();
    if (!oldest) return;
    const { outcome, buffer, pages, pieces } = oldest.open;
    const frame = await this.#plan.packs.add(await oldest.loose);
    for (const piece of pieces) outcome.extents.push({ ...piece, frame });
    await this.#plan.keep(frame, buffer.subarray(0, pages * PAGE_BYTES));
    this.#spareBuffers.push(buffer);
  }
}

function cite({ extents }: Outcome, page: number, { frame, framePage }: Extent): void {
  const last = extents.at(-1);
  const isSameFrame = last?.frame.pack === frame.pack && last.frame.offset === frame.offset;
  if (isSameFrame && last.page + last.pages === page && last.framePage + last.pages === framePage) last.pages++;
  else extents.push({ page, pages: 1, frame, framePage });
}

/** The changed pages, by how soon a waking guest needs them. */
function partsOf({ pages, workingSet }: ImageChange): Record<WorkingSetPart | 'rest', PageRange[]> {
  const changed = [...pages.runs()];
  const [recorded, predicted] = [rangesOf(workingSet, 'recorded'), rangesOf(workingSet, 'predicted')];
  const within = (ranges: PageRange[]): PageRange[] => {
    const set = PageSet.of(ranges);
    return changed.flatMap((run) => [...set.runs(...run)]);
  };
  const early = PageSet.of([...recorded, ...predicted]);
  return {
    recorded: within(recorded),
    predicted: within(predicted),
    rest: changed.flatMap((run) => [...early.gaps(...run)]),
  };
}

/** The new extents, and what is left of the old ones. */
function merge({ before }: ImageChange, { replaced, extents }: Outcome): Extent[] {
  const merged = [...extents];
  for (const gap of replaced.gaps(0, Math.ceil((before?.image.bytes ?? 0) / PAGE_BYTES))) {
    for (const extent of before?.image.extents(...gap) ?? []) merged.push(extent);
  }
  return merged.sort((a, b) => a.page - b.page);
}

/** Reads a file as whole pages, with zeros after its last byte. */
export function padded(read: ReadAt, bytes: number): ReadAt {
  return (offset, into) => {
    const length = Math.min(into.length, bytes - offset);
    return read(offset, into.fill(0, length).subarray(0, length));
  };
}

/** Fills `into` with an image's bytes from `offset` on. */
export type ReadAt = (offset: number, into: Buffer) => Promise<void>;
