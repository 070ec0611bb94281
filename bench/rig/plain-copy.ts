// The two baselines: a snapshot downloaded whole into plain files, and a bare VMM on those files.
import assert from 'node:assert';
import { closeSync, existsSync, fchmodSync, ftruncateSync, mkdirSync, openSync, writeSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { createGuest } from '../../host-agent/guest/client.ts';
import { mapLimit } from '../../shared/async.ts';
import { Bucket } from '../../shared/aws/bucket.ts';
import { newId } from '../../shared/ids.ts';
import { newProcessId } from '../../shared/process-ids.ts';
import { fetchManifest } from '../../shared/snapshots/fetch-manifest.ts';
import { isSharedLineage, type PackRef, packKey } from '../../shared/snapshots/keys.ts';
import type { Image } from '../../shared/snapshots/manifest.ts';
import { type Extent, IMAGE_NAMES } from '../../shared/snapshots/manifest-layout.ts';
import { storedBytesOf } from '../../shared/snapshots/packs.ts';
import { lineageOf, type SnapshotRef } from '../../shared/snapshots/ref.ts';
import { decompress } from '../../shared/snapshots/zstd.ts';
import { MINUTE_MS, PAGE_BYTES } from '../../shared/units.ts';
import { PackReader } from './pack-reader.ts';
import type { Rig } from './rig.ts';
import { type Command, type Sandbox, SHAPE } from './sandbox.ts';

const CONNECTIONS = 16;
const RAW_BLOCK = 0;

interface Target {
  image: Image;
  path: string;
}
type Piece = Extent & { fd: number; imageBytes: number };

export interface BareVm {
  exec(command: Command): Promise<string>;
  destroy(): Promise<void>;
}

/** A frame's pages in parts. zstd keeps what it cannot shrink in raw blocks (RFC 8878), which need no decoder or copy. */
async function unpack(stored: Buffer): Promise<Buffer[]> {
  const flags = stored.readUInt8(4);
  const singleSegment = (flags >> 5) & 1;
  const parts: Buffer[] = [];
  for (let at = 6 - singleSegment + (flags >> 6 === 0 ? singleSegment : 1 << (flags >> 6)); at < stored.length; ) {
    const header = stored.readUIntLE(at, 3);
    if (((header >> 1) & 3) !== RAW_BLOCK) return [await decompress(stored)];
    parts.push(stored.subarray(at + 3, at + 3 + (header >> 3)));
    at += 3 + (header >> 3);
  }
  return parts;
}

function writePiece({ fd, imageBytes, page, pages, framePage }: Piece, parts: Buffer[]): void {
  const start = framePage * PAGE_BYTES;
  const end = start + Math.min(pages * PAGE_BYTES, imageBytes - page * PAGE_BYTES);
  let partStart = 0;
  for (const part of parts) {
    const [from, to] = [Math.max(start, partStart), Math.min(end, partStart + part.length)];
    if (from < to) writeSync(fd, part, from - partStart, to - from, page * PAGE_BYTES + from - start);
    partStart += part.length;
  }
}

/** Writes the images' pages that come from packs of shared lineages, or those from the others. Checks no checksum. */
async function download(
  from: { endpoint?: string; bucket: string },
  targets: Target[],
  shared: boolean,
): Promise<number> {
  const packs = new Map<PackRef, Map<number, Piece[]>>();
  const fds = targets.map(({ image, path }) => {
    const fd = openSync(path, 'r+');
    for (const extent of image.extents()) {
      const { pack, offset } = extent.frame;
      if (isSharedLineage(lineageOf(pack)) !== shared) continue;
      const frames = packs.get(pack) ?? new Map<number, Piece[]>();
      packs.set(pack, frames.set(offset, [...(frames.get(offset) ?? []), { ...extent, fd, imageBytes: image.bytes }]));
    }
    return fd;
  });
  let bytes = 0;
  const idle = Array.from({ length: CONNECTIONS }, () => new PackReader(String(from.endpoint)));
  await mapLimit([...packs], CONNECTIONS, async ([pack, byOffset]) => {
    const frames = [...byOffset.values()].map(([piece]) => (piece as Piece).frame);
    const start = Math.min(...frames.map(({ offset }) => offset));
    const end = Math.max(...frames.map(({ offset, storedBytes }) => offset + storedBytes));
    const reader = idle.pop() as PackReader;
    const stored = await reader.read(`/${from.bucket}/${packKey(pack)}`, [start, end]);
    bytes += stored.length;
    for (const frame of frames) {
      const parts = await unpack(storedBytesOf(frame, stored, start));
      for (const piece of byOffset.get(frame.offset) ?? []) writePiece(piece, parts);
    }
    idle.push(reader);
  });
  for (const reader of idle) reader.close();
  for (const fd of fds) closeSync(fd);
  return bytes;
}

export async function savedRef(rig: Rig, sandbox: Sandbox): Promise<SnapshotRef> {
  return (await rig.item(sandbox.id)).saved?.ref as SnapshotRef;
}

/** Snapshots of one sandbox as plain files in a folder, one at a time. */
export class PlainCopy {
  readonly #rig: Rig;
  readonly #dir: string;
  readonly #near: Bucket;
  readonly #far: Bucket;

  constructor(rig: Rig, dir: string) {
    this.#rig = rig;
    this.#dir = dir;
    this.#near = new Bucket(rig.bucket.near, rig.name);
    this.#far = new Bucket(rig.bucket.far, rig.name);
    mkdirSync(dir);
  }

  /** Lays down what a host has from the base image. A disk from an earlier snapshot is kept, and written over. */
  async layBase(ref: SnapshotRef): Promise<void> {
    const { images, assets } = await fetchManifest(this.#near, ref);
    assert(assets, `Snapshot ${ref} has no memory.`);
    const tools = (await fetchManifest(this.#near, assets.tools)).images.disk;
    const targets = Object.entries({ ...images, tools })
      .filter(([name]) => name === 'memory' || name === 'state' || !existsSync(join(this.#dir, name)))
      .map(([name, image]) => ({ image: image as Image, path: join(this.#dir, name) }));
    for (const { image, path } of targets) {
      const fd = openSync(path, 'w');
      // The VMM's own user reopens them.
      fchmodSync(fd, 0o666);
      ftruncateSync(fd, image.bytes);
      closeSync(fd);
    }
    await download({ ...this.#rig.bucket.near, bucket: this.#rig.name }, targets, true);
  }

  /** Downloads all the rest through the proxy, and gives the bytes that took. */
  async download(ref: SnapshotRef): Promise<number> {
    const { images, bytes } = await fetchManifest(this.#far, ref);
    const targets = IMAGE_NAMES.map((name) => ({ image: images[name] as Image, path: join(this.#dir, name) }));
    return bytes.length + (await download({ ...this.#rig.bucket.far, bucket: this.#rig.name }, targets, false));
  }

  /** The whole of a sandbox's newest snapshot, in a new folder. */
  static async of(rig: Rig, sandbox: Sandbox, dir: string): Promise<PlainCopy> {
    const [copy, ref] = [new PlainCopy(rig, dir), await savedRef(rig, sandbox)];
    await copy.layBase(ref);
    await copy.download(ref);
    return copy;
  }

  remove(): Promise<void> {
    return rm(this.#dir, { recursive: true });
  }

  /** No control plane, no storage server, and no clock, entropy or identity for the guest. */
  async restore(): Promise<BareVm> {
    const [diskPath, toolsPath, memoryPath, statePath] = ['disk', 'tools', 'memory', 'state'].map((name) =>
      join(this.#dir, name),
    ) as [string, string, string, string];
    const vm = await this.#rig.vmm.restore({ ...SHAPE, id: newId('bare'), diskPath, toolsPath, memoryPath, statePath });
    await vm.start();
    const guest = createGuest((port) => vm.connect(port));
    return {
      async exec(command) {
        const id = newProcessId('process');
        let batch = await guest.exec(id, { ...command, stdin: Buffer.alloc(0) }, MINUTE_MS);
        const chunks = [...batch.chunks];
        while (!batch.exit) {
          batch = await guest.read(id, chunks.length, MINUTE_MS);
          chunks.push(...batch.chunks);
        }
        const output = Buffer.concat(chunks.map(({ data }) => data)).toString();
        assert.equal(batch.exit.exitCode, 0, output);
        return output;
      },
      destroy() {
        guest.interrupt(new Error('The VM was destroyed.'));
        return vm.destroy();
      },
    };
  }
}
