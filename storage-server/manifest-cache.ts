import { readFile, writeFile } from 'node:fs/promises';
import type { Bucket } from '../shared/aws/bucket.ts';
import { log } from '../shared/log.ts';
import { entryPath } from '../shared/protocols/storage/cache-layout.ts';
import { fetchManifest } from '../shared/snapshots/fetch-manifest.ts';
import { checkRef } from '../shared/snapshots/keys.ts';
import { Manifest } from '../shared/snapshots/manifest.ts';
import type { SnapshotRef } from '../shared/snapshots/ref.ts';
import type { CacheIndex } from './cache-index.ts';
import type { FrameCache } from './frame-cache.ts';
import type { RequestHedger } from './request-hedger.ts';
import type { Requester } from './requester.ts';

/** A manifest whose cached packs stay until it is released, which must happen once. */
export interface HeldManifest {
  manifest: Manifest;
  release(): void;
}

export interface ManifestSources {
  index: CacheIndex;
  frames: FrameCache;
  seedDirs: readonly string[];
  bucket: Bucket;
  hedger: RequestHedger;
}

interface InUse {
  loading: Promise<HeldManifest>;
  users: number;
}

/** Finds manifests in memory, in the seed folders, in the cache, and last in the bucket. */
export class ManifestCache {
  readonly #sources: ManifestSources;
  readonly #inUse = new Map<SnapshotRef, InUse>();

  constructor(sources: ManifestSources) {
    this.#sources = sources;
  }

  async open(ref: SnapshotRef, requester: Requester): Promise<HeldManifest> {
    checkRef(ref);
    return this.#use(ref, this.#inUse.get(ref) ?? { loading: this.#load(ref, requester), users: 0 });
  }

  /** Lets others open a manifest that is not in the bucket, for as long as anyone holds it. It is kept in memory alone. */
  share(manifest: Manifest, onUnused: () => void): Promise<HeldManifest> {
    const held = this.#hold(manifest);
    const release = (): void => {
      held.release();
      onUnused();
    };
    return this.#use(manifest.ref, { loading: Promise.resolve({ manifest, release }), users: 0 });
  }

  async #use(ref: SnapshotRef, shared: InUse): Promise<HeldManifest> {
    this.#inUse.set(ref, shared);
    shared.users++;
    const held = await shared.loading.catch((error: unknown) => {
      if (this.#inUse.get(ref) === shared) this.#inUse.delete(ref);
      throw error;
    });
    const release = (): void => {
      if (--shared.users > 0) return;
      this.#inUse.delete(ref);
      held.release();
    };
    return { manifest: held.manifest, release };
  }

  /** Keeps a copy of a manifest that is in the bucket. */
  async keep(manifest: Manifest): Promise<HeldManifest> {
    const { index } = this.#sources;
    const held = this.#hold(manifest);
    const entry = index.entry('manifests', manifest.ref);
    index.grow(entry, manifest.bytes.length - entry.bytes);
    try {
      await index.prepare(entry);
      await writeFile(entry.path, manifest.bytes, { mode: 0o600 });
    } catch (error) {
      log.warn('could not cache a manifest', { snapshot: manifest.ref, error });
    }
    return held;
  }

  async #load(ref: SnapshotRef, requester: Requester): Promise<HeldManifest> {
    const local = await this.#readLocal(ref);
    const held = local ? this.#hold(local) : await this.keep(await this.#fetch(ref, requester));
    await this.#sources.frames.findSeeds(held.manifest.packs).catch((error: unknown) => {
      log.warn('could not read a seed folder', { error });
    });
    return held;
  }

  async #readLocal(ref: SnapshotRef): Promise<Manifest | undefined> {
    const { index, seedDirs } = this.#sources;
    const seeds = seedDirs.map((seedDir) => entryPath(seedDir, 'manifests', ref));
    for (const path of [...seeds, entryPath(index.dir, 'manifests', ref)]) {
      try {
        return new Manifest(ref, await readFile(path));
      } catch {
        // The local copy is absent or torn. Only the copy in the bucket can count as damaged.
      }
    }
    return undefined;
  }

  #fetch(ref: SnapshotRef, requester: Requester): Promise<Manifest> {
    const { bucket, hedger } = this.#sources;
    const get = (key: string): Promise<Buffer | undefined> =>
      hedger.run((signal) => requester.count(bucket.get(key, signal)));
    return fetchManifest({ get }, ref);
  }

  #hold(manifest: Manifest): HeldManifest {
    const { index } = this.#sources;
    const entries = [index.entry('manifests', manifest.ref), ...manifest.packs.map((pack) => index.entry('raw', pack))];
    return { manifest, release: index.hold(entries) };
  }
}
