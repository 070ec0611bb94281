import assert from 'node:assert';
import type { Bucket } from '../../../shared/aws/bucket.ts';
import { TorporError } from '../../../shared/errors.ts';
import { compressFrame, type Frame, openFrame } from '../../../shared/snapshots/frames.ts';
import { type PackRef, packKey } from '../../../shared/snapshots/keys.ts';
import type { Manifest } from '../../../shared/snapshots/manifest.ts';
import { moveExtents } from '../../../shared/snapshots/manifest-encoder.ts';
import type { Extent } from '../../../shared/snapshots/manifest-layout.ts';
import { PackWriter, storedBytesOf } from '../../../shared/snapshots/packs.ts';
import type { SnapshotRef } from '../../../shared/snapshots/ref.ts';
import { PAGE_BYTES } from '../../../shared/units.ts';
import type { UsedFrame } from './page-usage.ts';

/** As for memory, where a fault wants few pages. */
const GATHERED_FRAME_PAGES = 32;

interface Place {
  frame: Frame;
  framePage: number;
}

/**
 * Copies live pages into new packs, each page once however many snapshots cite it, and remembers where they went. Pages
 * keep their order, so a working set stays together. Await each call before making the next.
 */
export class Repacker {
  readonly #bucket: Bucket;
  readonly #packs: PackWriter;
  /** By old pack, and by page in its unpacked form. */
  readonly #places = new Map<PackRef, Map<number, Place>>();
  /** Live pages of partly dead frames, until they fill a frame. */
  #gathered: { data: Buffer; settle(place: Place): void }[] = [];

  /** The new packs are named after `writer`. */
  constructor(bucket: Bucket, writer: SnapshotRef) {
    this.#bucket = bucket;
    this.#packs = new PackWriter(writer, (pack, bytes) => bucket.put(packKey(pack), bytes));
  }

  /** Every frame is checked on the way, so damage is never given a fresh checksum. */
  async copy(pack: PackRef, frames: UsedFrame[]): Promise<void> {
    const bytes = await this.#bucket.get(packKey(pack));
    if (!bytes) throw new TorporError('snapshot_damaged', `Pack ${pack} is not in the bucket.`);
    const places = new Map<number, Place>();
    this.#places.set(pack, places);
    for (const { frame, isLive } of frames) {
      const stored = storedBytesOf(frame, bytes);
      const raw = await openFrame(frame, stored);
      const whole = isLive.includes(0) ? undefined : await this.#packs.add({ ...frame, stored });
      for (let page = 0; page < frame.pages; page++) {
        const settle = (place: Place): void => void places.set(frame.rawPage + page, place);
        if (whole) settle({ frame: whole, framePage: page });
        else if (isLive[page])
          this.#gathered.push({ data: raw.subarray(page * PAGE_BYTES, (page + 1) * PAGE_BYTES), settle });
        if (this.#gathered.length === GATHERED_FRAME_PAGES) await this.#closeFrame();
      }
    }
  }

  /** Returns once the new packs are in the bucket. */
  async finish(): Promise<void> {
    await this.#closeFrame();
    await this.#packs.finish();
  }

  /** A manifest of the same content that cites none of the copied packs. */
  rewrite(manifest: Manifest, ref: SnapshotRef): Manifest {
    return moveExtents(manifest, ref, (extents) => {
      const moved: Extent[] = [];
      for (const extent of extents) this.#move(extent, moved);
      return moved;
    });
  }

  #move(extent: Extent, into: Extent[]): void {
    const places = this.#places.get(extent.frame.pack);
    if (!places) {
      into.push(extent);
      return;
    }
    for (let index = 0; index < extent.pages; index++) {
      const place = places.get(extent.frame.rawPage + extent.framePage + index);
      assert(place, `A cited page of pack ${extent.frame.pack} was not copied.`);
      const page = extent.page + index;
      const last = into.at(-1);
      const continues = last?.frame === place.frame && last.framePage + last.pages === place.framePage;
      if (continues && last.page + last.pages === page) last.pages++;
      else into.push({ page, pages: 1, ...place });
    }
  }

  async #closeFrame(): Promise<void> {
    const pages = this.#gathered;
    if (pages.length === 0) return;
    this.#gathered = [];
    const frame = await this.#packs.add(await compressFrame(Buffer.concat(pages.map(({ data }) => data))));
    for (const [framePage, { settle }] of pages.entries()) settle({ frame, framePage });
  }
}
