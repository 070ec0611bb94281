import { type Frame, inPackOrder } from './frames.ts';
import type { PackRef } from './keys.ts';
import { Manifest } from './manifest.ts';
import {
  digestOf,
  EXTENT_ROW_BYTES,
  type Extent,
  FRAME_ROW_BYTES,
  HOT_ROW_BYTES,
  type HotRun,
  IMAGE_NAMES,
  type ImageName,
  MAGIC,
  VERSION,
} from './manifest-layout.ts';
import type { Assets, SnapshotRef } from './ref.ts';

export interface ImageDraft {
  bytes: number;
  /** In page order. */
  extents: Extent[];
  /** In page order. */
  workingSet: HotRun[];
}

export interface ManifestDraft {
  assets?: Assets;
  images: Partial<Record<ImageName, ImageDraft>>;
}

function u32(value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32LE(value);
  return bytes;
}

function table<Row>(rows: Row[], rowBytes: number, write: (bytes: Buffer, at: number, row: Row) => void): Buffer {
  const bytes = Buffer.alloc(4 + rows.length * rowBytes);
  bytes.writeUInt32LE(rows.length);
  for (const [index, row] of rows.entries()) write(bytes, 4 + index * rowBytes, row);
  return bytes;
}

function names(refs: string[]): Buffer {
  const encoded = refs.map((ref) => {
    const bytes = Buffer.from(`\0\0${ref}`, 'latin1');
    bytes.writeUInt16LE(ref.length);
    return bytes;
  });
  return Buffer.concat([u32(refs.length), ...encoded]);
}

function encodeImage(name: ImageName, image: ImageDraft, indexOf: (frame: Frame) => number): Buffer[] {
  const size = Buffer.alloc(8);
  size.writeBigUInt64LE(BigInt(image.bytes));
  const extents = table(image.extents, EXTENT_ROW_BYTES, (bytes, at, extent) => {
    bytes.writeUInt32LE(extent.page, at);
    bytes.writeUInt16LE(extent.pages, at + 4);
    bytes.writeUInt16LE(extent.framePage, at + 6);
    bytes.writeUInt32LE(indexOf(extent.frame), at + 8);
  });
  const workingSet = table(image.workingSet, HOT_ROW_BYTES, (bytes, at, run) => {
    bytes.writeUInt32LE(run.page, at);
    bytes.writeUInt16LE(run.pages, at + 4);
    bytes.writeUInt16LE(run.age, at + 6);
  });
  return [u32(IMAGE_NAMES.indexOf(name)), size, extents, workingSet];
}

/** Lists only the frames and packs that an extent cites. The result has been through the decoder's checks. */
export function encodeManifest(ref: SnapshotRef, { assets, images }: ManifestDraft): Manifest {
  const present = IMAGE_NAMES.flatMap((name) => (images[name] ? [{ name, image: images[name] }] : []));
  const frames = inPackOrder(present.flatMap(({ image }) => image.extents.map((extent) => extent.frame)));
  const packs = new Map<PackRef, { index: number; frameAt: Map<number, number> }>();
  for (const [index, frame] of frames.entries()) {
    const pack = packs.get(frame.pack) ?? { index: packs.size, frameAt: new Map<number, number>() };
    pack.frameAt.set(frame.offset, index);
    packs.set(frame.pack, pack);
  }
  const indexOf = (frame: Frame): number => packs.get(frame.pack)?.frameAt.get(frame.offset) as number;
  const body = Buffer.concat([
    MAGIC,
    u32(VERSION),
    names(assets ? [assets.kernel, assets.initrd, assets.tools] : []),
    names([...packs.keys()]),
    table(frames, FRAME_ROW_BYTES, (bytes, at, frame) => {
      bytes.writeUInt32LE(packs.get(frame.pack)?.index as number, at);
      bytes.writeUInt32LE(frame.offset, at + 4);
      bytes.writeUInt32LE(frame.storedBytes, at + 8);
      bytes.writeUInt16LE(frame.rawPage, at + 12);
      bytes.writeUInt16LE(frame.pages, at + 14);
      bytes.set(frame.checksum, at + 16);
    }),
    u32(present.length),
    ...present.flatMap(({ name, image }) => encodeImage(name, image, indexOf)),
  ]);
  return new Manifest(ref, Buffer.concat([body, digestOf(body)]));
}

/** A manifest of the same content under a new name, with each image's extents as `move` gives them. */
export function moveExtents(manifest: Manifest, ref: SnapshotRef, move: (extents: Extent[]) => Extent[]): Manifest {
  const images: ManifestDraft['images'] = {};
  for (const name of IMAGE_NAMES) {
    const image = manifest.images[name];
    if (image) images[name] = { bytes: image.bytes, extents: move([...image.extents()]), workingSet: image.workingSet };
  }
  return encodeManifest(ref, { assets: manifest.assets, images });
}

export function moveFrames(manifest: Manifest, ref: SnapshotRef, move: (frame: Frame) => Frame): Manifest {
  return moveExtents(manifest, ref, (extents) => extents.map((extent) => ({ ...extent, frame: move(extent.frame) })));
}
