// A frame is served from a file only after this process has seen it match its checksum. So the cache need not be
// durable or record what it has: a torn or stale file is just a miss. It never has the only copy of anything durable.
import { mapLimit } from '../shared/async.ts';
import { entryFolder, entryPath } from '../shared/protocols/storage/cache-layout.ts';
import { InFlight, Serial } from '../shared/serial.ts';
import { type Frame, matchesChecksum } from '../shared/snapshots/frames.ts';
import type { PackRef } from '../shared/snapshots/keys.ts';
import type { Extent } from '../shared/snapshots/manifest-layout.ts';
import { lineageOf } from '../shared/snapshots/ref.ts';
import { LocalFile, namesIn } from '../shared/system/local-file.ts';
import { PAGE_BYTES } from '../shared/units.ts';
import type { CacheIndex } from './cache-index.ts';

const MAX_OPEN_FILES = 512;
const CHECKS_AT_ONCE = 4;

/** Frames are known by their `rawPage`. */
interface CachedPack {
  own: LocalFile;
  /** Whether `own` may have frames from before this process started. */
  isLeftOver: boolean;
  seed?: LocalFile;
  good: Map<number, LocalFile>;
  /** Frames that were checked for in the seed and in the left-over file, and are in neither. */
  absent: Set<number>;
  checking: Map<number, Promise<void>>;
}

/** Decompressed frames on this host: a sparse file for each pack, in the cache or in a seed folder. */
export class FrameCache {
  readonly #index: CacheIndex;
  readonly #seedDirs: readonly string[];
  readonly #packs = new Map<PackRef, CachedPack>();
  /** Least recently used first. */
  readonly #openFiles = new Set<LocalFile>();
  readonly #puts = new InFlight();
  readonly #closings = new Serial();

  constructor(index: CacheIndex, seedDirs: readonly string[]) {
    this.#index = index;
    this.#seedDirs = seedDirs;
  }

  /** Looks for these held packs in the seed folders. */
  async findSeeds(packs: readonly PackRef[]): Promise<void> {
    const unseeded = new Set(packs.filter((pack) => !this.#pack(pack).seed));
    for (const lineage of new Set([...unseeded].map(lineageOf))) {
      for (const seedDir of this.#seedDirs) {
        for (const name of await namesIn(entryFolder(seedDir, lineage, 'raw'))) {
          const ref: PackRef = `${lineage}/${name}`;
          if (unseeded.has(ref)) this.#pack(ref).seed ??= new LocalFile(entryPath(seedDir, 'raw', ref));
        }
      }
    }
  }

  has(frame: Frame): boolean {
    return this.#packs.get(frame.pack)?.good.has(frame.rawPage) ?? false;
  }

  /** Whether a frame is here, or is expected to be found in a seed when it is first needed. */
  hasOrIsSeeded(frame: Frame): boolean {
    const pack = this.#pack(frame.pack);
    return pack.good.has(frame.rawPage) || (pack.seed !== undefined && !pack.absent.has(frame.rawPage));
  }

  /** Whether a local file is worth checking for a frame that has not been seen yet. */
  mayHave(frame: Frame): boolean {
    const pack = this.#pack(frame.pack);
    return (pack.isLeftOver || pack.seed !== undefined) && !pack.absent.has(frame.rawPage);
  }

  /** Those of `frames` that have to come from the bucket. */
  async missing(frames: Frame[]): Promise<Frame[]> {
    const unseen = frames.filter((frame) => !this.has(frame));
    const likely = unseen.filter((frame) => this.mayHave(frame));
    if (likely.length > 0) await mapLimit(likely, CHECKS_AT_ONCE, (frame) => this.#check(frame));
    return unseen.filter((frame) => !this.has(frame));
  }

  /** Fills `into` from `skipBytes` into an extent. Gives false, and counts the frame as missing, when it cannot. */
  async read({ frame, framePage }: Extent, skipBytes: number, into: Buffer): Promise<boolean> {
    const pack = this.#pack(frame.pack);
    const file = pack.good.get(frame.rawPage);
    if (!file) return false;
    try {
      await this.#use(file).read((frame.rawPage + framePage) * PAGE_BYTES + skipBytes, into);
      return true;
    } catch {
      // The bucket has the frame too, so why the local copy failed does not matter.
      this.#invalidate(frame.pack, file);
      return false;
    }
  }

  /** Keeps a frame's checked pages. */
  async put(frame: Frame, raw: Buffer): Promise<void> {
    if (this.has(frame)) return;
    const entry = this.#index.entry('raw', frame.pack);
    const release = this.#index.hold([entry]);
    const pack = this.#pack(frame.pack);
    const file = pack.own;
    const write = async (): Promise<void> => {
      try {
        // Counted first, since a write that fails may still take up room.
        this.#index.grow(entry, raw.length);
        await this.#use(file).write(frame.rawPage * PAGE_BYTES, raw);
        if (pack.own === file) pack.good.set(frame.rawPage, file);
      } catch (error) {
        this.#index.grow(entry, 1 - raw.length);
        this.#invalidate(frame.pack, file);
        throw error;
      } finally {
        release();
      }
    };
    await this.#puts.track(write());
  }

  putsEnded(): Promise<void> {
    return this.#puts.settled();
  }

  async close(): Promise<void> {
    await this.putsEnded();
    await this.#closings.run(() => {});
    await Promise.all([...this.#openFiles].map((file) => this.#close(file)));
  }

  #pack(ref: PackRef): CachedPack {
    const known = this.#packs.get(ref);
    if (known) return known;
    const entry = this.#index.entry('raw', ref);
    const pack: CachedPack = {
      own: this.#ownFile(ref),
      isLeftOver: entry.bytes > 0,
      good: new Map(),
      absent: new Set(),
      checking: new Map(),
    };
    entry.forget = async () => {
      this.#packs.delete(ref);
      await Promise.all([this.#close(pack.own), pack.seed && this.#close(pack.seed)]);
    };
    this.#packs.set(ref, pack);
    return pack;
  }

  #ownFile(ref: PackRef): LocalFile {
    const entry = this.#index.entry('raw', ref);
    return new LocalFile(entry.path, { writable: true, beforeCreate: () => this.#index.prepare(entry) });
  }

  #check(frame: Frame): Promise<void> {
    const pack = this.#pack(frame.pack);
    const check = async (): Promise<void> => {
      const raw = Buffer.allocUnsafe(frame.pages * PAGE_BYTES);
      for (const file of [pack.seed, pack.isLeftOver ? pack.own : undefined]) {
        if (!file) continue;
        const reading = this.#use(file).read(frame.rawPage * PAGE_BYTES, raw);
        // A file that is short or gone simply lacks the frame.
        if (await reading.then(() => matchesChecksum(frame, raw)).catch(() => false)) {
          pack.good.set(frame.rawPage, file);
          return;
        }
      }
      pack.absent.add(frame.rawPage);
    };
    if (pack.good.has(frame.rawPage)) return Promise.resolve();
    const checking = pack.checking.get(frame.rawPage) ?? check().finally(() => pack.checking.delete(frame.rawPage));
    pack.checking.set(frame.rawPage, checking);
    return checking;
  }

  /** After a file has failed, every frame in it has to match its checksum again. */
  #invalidate(ref: PackRef, file: LocalFile): void {
    const pack = this.#pack(ref);
    for (const [rawPage, holder] of pack.good) {
      if (holder !== file) continue;
      pack.good.delete(rawPage);
      pack.absent.delete(rawPage);
    }
    void this.#close(file);
    if (file === pack.seed) pack.seed = new LocalFile(file.path);
    if (file !== pack.own) return;
    pack.own = this.#ownFile(ref);
    pack.isLeftOver = true;
  }

  #use(file: LocalFile): LocalFile {
    this.#openFiles.delete(file);
    this.#openFiles.add(file);
    if (this.#openFiles.size > MAX_OPEN_FILES) this.#closeOldest(this.#openFiles.values().next().value as LocalFile);
    return file;
  }

  /** A write-back that fails while the file is closed may never be reported, so a written file is synced first. */
  #closeOldest(file: LocalFile): void {
    if (!file.hasUnsyncedWrites) return void this.#close(file);
    this.#openFiles.delete(file);
    void this.#closings.run(async () => {
      // The file remembers a failure, and its next read throws.
      await file.sync().catch(() => {});
      if (!this.#openFiles.has(file)) await this.#close(file);
    });
  }

  async #close(file: LocalFile): Promise<void> {
    this.#openFiles.delete(file);
    // Nothing in the cache is lost by a failed close.
    await file.close().catch(() => {});
  }
}
