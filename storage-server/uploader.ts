// Packs first and the manifest last, so a manifest in the bucket always has its packs.
import type { Bucket } from '../shared/aws/bucket.ts';
import { messageOf, TorporError } from '../shared/errors.ts';
import { log } from '../shared/log.ts';
import type { UploadResult } from '../shared/protocols/storage/storage.ts';
import { InFlight } from '../shared/serial.ts';
import type { Frame } from '../shared/snapshots/frames.ts';
import { checkRef, isName, isSharedLineage, manifestKey, packKey, writerOf } from '../shared/snapshots/keys.ts';
import { PackWriter } from '../shared/snapshots/packs.ts';
import { lineageOf, type SnapshotRef, snapshotIdOf } from '../shared/snapshots/ref.ts';
import { type SnapshotPlan, writeSnapshot } from '../shared/snapshots/snapshot-writer.ts';
import type { CacheIndex } from './cache-index.ts';
import type { FrameCache } from './frame-cache.ts';
import type { HeldManifest, ManifestCache } from './manifest-cache.ts';

/** Each upload holds a few packs in memory. */
const MAX_UPLOADS_AT_ONCE = 4;
const WIDEST_PACK_SUFFIX = '-9999999';

export interface UploaderParts {
  bucket: Bucket;
  index: CacheIndex;
  frames: FrameCache;
  manifests: ManifestCache;
}

export type UploadPlan = Omit<SnapshotPlan, 'packs' | 'keep'>;

export interface Upload extends UploadResult {
  held: HeldManifest;
}

/** Refuses a name under which the snapshot would break the rules that collection relies on. */
export function checkNewRef(ref: SnapshotRef, parent: { ref: SnapshotRef; packs: readonly SnapshotRef[] }): void {
  checkRef(ref);
  if (!isName(snapshotIdOf(ref) + WIDEST_PACK_SUFFIX)) {
    throw new TorporError('invalid_request', `The id of snapshot ${ref} is too long.`);
  }
  if (ref === parent.ref || parent.packs.some((pack) => writerOf(pack) === ref)) {
    throw new TorporError('conflict', `Snapshot ${ref} exists already.`);
  }
  const foreign = parent.packs.map(lineageOf).find((cited) => cited !== lineageOf(ref) && !isSharedLineage(cited));
  if (foreign) throw new TorporError('invalid_request', `Snapshot ${ref} cannot build on lineage ${foreign}.`);
}

/** Puts snapshots in the bucket, and leaves their frames in the cache so that this host need not fetch them. */
export class Uploader {
  readonly #parts: UploaderParts;
  readonly #waiting = new Set<() => void>();
  #freeTurns = MAX_UPLOADS_AT_ONCE;

  constructor(parts: UploaderParts) {
    this.#parts = parts;
  }

  async upload(plan: UploadPlan): Promise<Upload> {
    await this.#waitForTurn(plan.signal);
    try {
      return await this.#upload(plan);
    } catch (error) {
      await this.#parts.index.evict((entry) => entry.kind === 'raw' && writerOf(entry.ref) === plan.ref);
      throw error;
    } finally {
      const [next] = this.#waiting;
      if (next) next();
      else this.#freeTurns++;
    }
  }

  async #waitForTurn(signal: AbortSignal | undefined): Promise<void> {
    if (this.#freeTurns > 0) {
      this.#freeTurns--;
      return;
    }
    await new Promise<void>((resolve, reject) => {
      const leave = (): void => {
        this.#waiting.delete(leave);
        signal?.removeEventListener('abort', leave);
        if (signal?.aborted) reject(signal.reason);
        else resolve();
      };
      this.#waiting.add(leave);
      if (signal?.aborted) leave();
      else signal?.addEventListener('abort', leave);
    });
  }

  async #upload(plan: UploadPlan): Promise<Upload> {
    const { index, frames, manifests } = this.#parts;
    const releases = new Map<string, () => void>();
    const puts = new InFlight();
    let canKeep = true;
    const keep = async (frame: Frame, raw: Buffer): Promise<void> => {
      if (!canKeep) return;
      if (!releases.has(frame.pack)) releases.set(frame.pack, index.hold([index.entry('raw', frame.pack)]));
      await frames.put(frame, raw).catch((error: unknown) => {
        // A host whose disk is full must still be able to get its guests into the bucket.
        canKeep = false;
        log.warn('could not cache an upload', { snapshot: plan.ref, error });
      });
    };
    try {
      const packs = new PackWriter(plan.ref, (pack, bytes) => puts.track(this.#put(packKey(pack), bytes, plan)));
      const manifest = await writeSnapshot({ ...plan, packs, keep });
      await this.#put(manifestKey(plan.ref), manifest.bytes, plan);
      let storedBytes = 0;
      for (const [pack, bytes] of manifest.citedBytes()) {
        if (lineageOf(pack) === lineageOf(plan.ref)) storedBytes += bytes;
      }
      const uploadedBytes = packs.storedBytes + manifest.bytes.length;
      return { held: await manifests.keep(manifest), uploadedBytes, storedBytes };
    } finally {
      // No pack may land after the caller has given the upload up and dropped its pin.
      await puts.settled();
      for (const release of releases.values()) release();
    }
  }

  async #put(key: string, bytes: Buffer, { ref, signal }: UploadPlan): Promise<void> {
    await this.#parts.bucket.put(key, bytes, signal).catch((cause: unknown) => {
      signal?.throwIfAborted();
      throw new TorporError('unavailable', `Could not upload snapshot ${ref}: ${messageOf(cause)}`, {}, { cause });
    });
  }
}
