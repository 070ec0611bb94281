// Much of a guest's page cache is programs and libraries that it read from the image, which every host has. A snapshot cites
// the image for such a page, so it is neither uploaded nor fetched.
import { isSharedLineage } from '../shared/snapshots/keys.ts';
import type { Extent } from '../shared/snapshots/manifest-layout.ts';
import { pagesOf } from '../shared/snapshots/page-set.ts';
import { lineageOf } from '../shared/snapshots/ref.ts';
import { GIB, PAGE_BYTES } from '../shared/units.ts';
import type { ImageReader } from './image-reader.ts';

const MAX_PAGES = GIB / PAGE_BYTES;
/** Prime, so that it falls on every field of an array of structures. */
const SAMPLE_EVERY_BYTES = 127;

/** Only suggests that two pages are equal. */
function fingerprint(bytes: Buffer, start: number): number {
  let hash = 0;
  for (let at = start; at < start + PAGE_BYTES - 4; at += SAMPLE_EVERY_BYTES) {
    hash = Math.imul(hash ^ (hash >>> 15) ^ bytes.readInt32LE(at), 0x9e3779b1);
  }
  return hash >> 2;
}

function isShared({ frame }: Extent): boolean {
  return isSharedLineage(lineageOf(frame.pack));
}

/** The pages of the image that one guest has read since it woke. */
export class ImageCopies {
  /** Pages of the disk, by fingerprint. */
  readonly #read = new Map<number, number>();
  readonly #candidate = Buffer.allocUnsafeSlow(PAGE_BYTES);

  noteRead(disk: ImageReader, offset: number, bytes: Buffer): void {
    for (const extent of disk.image.extents(...pagesOf([offset, offset + bytes.length]))) {
      if (!isShared(extent)) continue;
      for (let page = extent.page; page < extent.page + extent.pages && this.#read.size < MAX_PAGES; page++) {
        const start = page * PAGE_BYTES - offset;
        if (start >= 0 && start + PAGE_BYTES <= bytes.length) this.#read.set(fingerprint(bytes, start), page);
      }
    }
  }

  /** Gives a page of the image that has the same bytes. Await each call before making the next. */
  find(disk: ImageReader, data: Buffer): Promise<Extent | undefined> | undefined {
    const page = this.#read.get(fingerprint(data, 0));
    return page === undefined ? undefined : this.#compare(disk, page, data);
  }

  async #compare(disk: ImageReader, page: number, data: Buffer): Promise<Extent | undefined> {
    const [extent] = disk.image.extents(page, page + 1);
    if (!extent || !isShared(extent)) return undefined;
    const unread = await disk.readLocal(page * PAGE_BYTES, this.#candidate);
    return unread.length === 0 && this.#candidate.equals(data) ? extent : undefined;
  }
}
