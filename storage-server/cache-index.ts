import { mkdir, rm, rmdir, stat } from 'node:fs/promises';
import { dirname } from 'node:path';
import { log } from '../shared/log.ts';
import { entryFolder, entryPath, layoutRoot } from '../shared/protocols/storage/cache-layout.ts';
import { Serial } from '../shared/serial.ts';
import { isSharedLineage } from '../shared/snapshots/keys.ts';
import { lineageOf, type SnapshotRef } from '../shared/snapshots/ref.ts';
import { namesIn } from '../shared/system/local-file.ts';

const ENTRY_KINDS = ['manifests', 'raw'] as const;
const STAT_BLOCK_BYTES = 512;
/** Eviction goes a little below the cap, so that it does not run for every frame. */
const EVICT_DOWN_TO = 0.9;

/** One file of the cache, which need not exist yet. */
export interface CacheEntry {
  readonly kind: (typeof ENTRY_KINDS)[number];
  readonly ref: SnapshotRef;
  readonly path: string;
  bytes: number;
  users: number;
  usedAt: number;
  /** Called as it is evicted. */
  forget?: () => Promise<void>;
}

/** Counts the cache's files and who uses them, and removes the least recently used when they pass the cap. */
export class CacheIndex {
  readonly dir: string;
  readonly #capBytes: number;
  readonly #entries = new Map<string, CacheEntry>();
  /** Removals and creations are serialised, so that an eviction cannot delete a file that was created after it. */
  readonly #changes = new Serial();
  #bytes = 0;

  constructor(dir: string, capBytes: number) {
    this.dir = dir;
    this.#capBytes = capBytes;
  }

  /** Indexes the files that an earlier server left in the cache. */
  async scan(): Promise<void> {
    for (const lineage of await namesIn(layoutRoot(this.dir))) {
      for (const kind of ENTRY_KINDS) {
        const names = await namesIn(entryFolder(this.dir, lineage, kind));
        await Promise.all(
          names.map(async (name) => {
            const entry = this.entry(kind, `${lineage}/${name}`);
            const { blocks, mtimeMs } = await stat(entry.path);
            entry.bytes = Math.max(1, blocks) * STAT_BLOCK_BYTES;
            entry.usedAt = mtimeMs;
            this.#bytes += entry.bytes;
          }),
        );
      }
    }
    this.#trim();
  }

  /** Whether the cache is at its cap. Eviction keeps it below, unless the entries in use fill it. */
  get isFull(): boolean {
    return this.#bytes >= this.#capBytes;
  }

  entry(kind: CacheEntry['kind'], ref: SnapshotRef): CacheEntry {
    const key = `${kind}/${ref}`;
    let entry = this.#entries.get(key);
    if (!entry) {
      entry = { kind, ref, path: entryPath(this.dir, kind, ref), bytes: 0, users: 0, usedAt: Date.now() };
      this.#entries.set(key, entry);
    }
    return entry;
  }

  /** Keeps entries until the returned function is called. */
  hold(entries: CacheEntry[]): () => void {
    for (const entry of entries) entry.users++;
    return () => {
      for (const entry of entries) {
        entry.users--;
        entry.usedAt = Date.now();
      }
      // Entries of seeded packs stay: they take no room, and the next guest need not verify their frames again.
      const empty = entries.filter(({ users, bytes, ref }) => users + bytes === 0 && !isSharedLineage(lineageOf(ref)));
      if (empty.length > 0) void this.#remove(empty);
      this.#trim();
    };
  }

  /** Call before creating a held entry's file. */
  async prepare(entry: CacheEntry): Promise<void> {
    await this.#changes.run(() => mkdir(dirname(entry.path), { recursive: true, mode: 0o700 }));
  }

  grow(entry: CacheEntry, bytes: number): void {
    entry.bytes += bytes;
    this.#bytes += bytes;
  }

  lineages(): string[] {
    const stored = [...this.#entries.values()].filter((entry) => entry.bytes > 0);
    return [...new Set(stored.map((entry) => lineageOf(entry.ref)))].sort();
  }

  /** Removes the entries that match and that nobody holds. */
  evict(matches: (entry: CacheEntry) => boolean): Promise<void> {
    return this.#remove([...this.#entries.values()].filter((entry) => entry.users === 0 && matches(entry)));
  }

  refsIn(lineage: string): string[] {
    return [...this.#entries.values()]
      .filter(({ bytes, ref }) => bytes > 0 && lineageOf(ref) === lineage)
      .map(({ ref }) => ref);
  }

  #trim(): void {
    if (this.#bytes <= this.#capBytes) return;
    const unused = [...this.#entries.values()].filter((entry) => entry.users === 0);
    let excess = this.#bytes - this.#capBytes * EVICT_DOWN_TO;
    const oldest: CacheEntry[] = [];
    for (const entry of unused.sort((a, b) => a.usedAt - b.usedAt)) {
      if (excess <= 0) break;
      oldest.push(entry);
      excess -= entry.bytes;
    }
    if (oldest.length > 0) void this.#remove(oldest);
  }

  #remove(entries: CacheEntry[]): Promise<void> {
    const closing = entries.map((entry) => entry.forget?.());
    for (const entry of entries) {
      this.#entries.delete(`${entry.kind}/${entry.ref}`);
      this.#bytes -= entry.bytes;
    }
    const removal = this.#changes.run(async () => {
      await Promise.all(closing);
      const stored = entries.filter((entry) => entry.bytes > 0);
      for (const entry of stored) await rm(entry.path, { force: true });
      const live = new Set([...this.#entries.values()].map((entry) => lineageOf(entry.ref)));
      for (const lineage of new Set(entries.map((entry) => lineageOf(entry.ref)))) {
        if (!live.has(lineage)) await this.#removeFolders(lineage);
      }
    });
    removal.catch((error: unknown) => log.warn('could not evict from the snapshot cache', { error }));
    return removal;
  }

  async #removeFolders(lineage: string): Promise<void> {
    const folders = ENTRY_KINDS.map((kind) => entryFolder(this.dir, lineage, kind));
    // A folder that was never made, or has a file again, is fine as it is.
    for (const folder of [...folders, dirname(folders[0] as string)]) await rmdir(folder).catch(() => {});
  }
}
