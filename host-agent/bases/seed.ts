// A seed folder holds shared snapshots for every host on a machine. A manifest appears there only after its packs are
// durable, and each file by a rename, so readers need no lock. `seed-retention.ts` says how long a seed stays.
import { createHash } from 'node:crypto';
import { mkdir, readFile, rename, rm, stat, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { mapLimit } from '../../shared/async.ts';
import type { Bucket } from '../../shared/aws/bucket.ts';
import { isErrno, TorporError } from '../../shared/errors.ts';
import { type EntryKind, entryFolder, entryPath, layoutRoot } from '../../shared/protocols/storage/cache-layout.ts';
import { fetchManifest } from '../../shared/snapshots/fetch-manifest.ts';
import { type Frame, openFrame } from '../../shared/snapshots/frames.ts';
import { checkRef, isName, manifestKey, type PackRef, packKey } from '../../shared/snapshots/keys.ts';
import { Manifest } from '../../shared/snapshots/manifest.ts';
import { moveFrames } from '../../shared/snapshots/manifest-encoder.ts';
import { PackWriter, storedBytesOf } from '../../shared/snapshots/packs.ts';
import { PageSet, pagesOf } from '../../shared/snapshots/page-set.ts';
import { lineageOf, type SnapshotRef } from '../../shared/snapshots/ref.ts';
import { padded, writeSnapshot } from '../../shared/snapshots/snapshot-writer.ts';
import { LocalFile, namesIn, replaceFile, syncPath, unlessAbsent } from '../../shared/system/local-file.ts';
import { Undo } from '../../shared/undo.ts';
import { PAGE_BYTES } from '../../shared/units.ts';
import { dataRanges } from '../system/sparse-file.ts';
import { makeScratch, SEED_FOLDERS } from './seed-retention.ts';

const ENTRY_KINDS: EntryKind[] = ['packs', 'raw', 'manifests'];
const PACKS_AT_ONCE = 4;
const ID_CHARS = 16;
const DRAFT_ID = 'draft';

export interface SeededSnapshot {
  seedDir: string;
  bucket: Bucket;
  ref: SnapshotRef;
}

export function assetLineage(sha256: string): string {
  return `asset-${sha256}`;
}

/** Stores a sparse file as an asset, unless the folder has it. `sha256` names its content and is taken on trust. */
export async function importFile(request: { seedDir: string; path: string; sha256: string }): Promise<SnapshotRef> {
  const { seedDir, path, sha256 } = request;
  if (!/^[0-9a-f]{64}$/.test(sha256)) throw new TorporError('invalid_request', `${sha256} is not a SHA-256 in hex.`);
  const lineage = assetLineage(sha256);
  const find = async (): Promise<SnapshotRef | undefined> => {
    const id = (await namesIn(entryFolder(seedDir, lineage, 'manifests'))).filter(isName).sort()[0];
    return id === undefined ? undefined : `${lineage}/${id}`;
  };
  const found = await find();
  if (found) return found;

  const scratch = await makeScratch(seedDir);
  try {
    const ref = await buildAsset(scratch, lineage, path);
    await rename(join(layoutRoot(scratch), lineage), join(layoutRoot(seedDir), lineage));
    await syncPath(layoutRoot(seedDir));
    return ref;
  } catch (error) {
    const winner = isErrno(error, 'ENOTEMPTY', 'EEXIST') ? await find() : undefined;
    if (winner) return winner;
    throw error;
  } finally {
    await rm(scratch, { recursive: true, force: true });
  }
}

/** Copies a snapshot's manifest, and the packs that it cites in its own lineage, from the bucket into the folder. */
export async function exportSnapshot({ seedDir, bucket, ref }: SeededSnapshot): Promise<void> {
  checkRef(ref);
  if (await unlessAbsent(stat(entryPath(seedDir, 'manifests', ref)))) return;
  const manifest = await fetchManifest(bucket, ref);
  await makeEntryFolders(seedDir, lineageOf(ref));
  await mapLimit(ownPacks(manifest), PACKS_AT_ONCE, async (pack) => {
    const bytes = await bucket.get(packKey(pack));
    if (!bytes) throw new TorporError('snapshot_damaged', `Pack ${pack} is not in the bucket.`);
    // Written in place: readers check each frame, and anyone else who writes here writes the same bytes.
    const raw = new LocalFile(entryPath(seedDir, 'raw', pack), { writable: true });
    try {
      for (const frame of framesIn(manifest, pack)) {
        await raw.write(frame.rawPage * PAGE_BYTES, await openFrame(frame, storedBytesOf(frame, bytes)));
      }
      await raw.sync();
    } finally {
      await raw.close();
    }
    await replaceFile(entryPath(seedDir, 'packs', pack), bytes);
  });
  await syncPath(entryFolder(seedDir, lineageOf(ref), 'raw'));
  await replaceFile(entryPath(seedDir, 'manifests', ref), manifest.bytes);
}

/** Uploads a seed's own packs and then its manifest, unless the bucket has that. Seeds that it cites go separately. */
export async function publishSeed({ seedDir, bucket, ref }: SeededSnapshot): Promise<void> {
  checkRef(ref);
  if (await bucket.head(manifestKey(ref))) return;
  const stored = await unlessAbsent(readFile(entryPath(seedDir, 'manifests', ref)));
  if (!stored) throw new TorporError('not_found', `Snapshot ${ref} is neither in the bucket nor in ${seedDir}.`);
  const manifest = new Manifest(ref, stored);
  await mapLimit(ownPacks(manifest), PACKS_AT_ONCE, async (pack) => {
    // Another host may be doing the same, or an earlier attempt may have got this far.
    if (await bucket.head(packKey(pack))) return;
    const bytes = await readFile(entryPath(seedDir, 'packs', pack));
    // Guests read the decompressed copy, so damage in this one would otherwise show only on some other host.
    for (const frame of framesIn(manifest, pack)) await openFrame(frame, storedBytesOf(frame, bytes));
    await bucket.put(packKey(pack), bytes);
  });
  await bucket.put(manifestKey(ref), manifest.bytes);
}

function ownPacks(manifest: Manifest): PackRef[] {
  return manifest.packs.filter((pack) => lineageOf(pack) === lineageOf(manifest.ref));
}

function framesIn(manifest: Manifest, pack: PackRef): Frame[] {
  return [...manifest.frames()].filter((frame) => frame.pack === pack);
}

async function makeEntryFolders(dir: string, lineage: string): Promise<void> {
  for (const kind of ENTRY_KINDS) await mkdir(entryFolder(dir, lineage, kind), SEED_FOLDERS);
}

/** A file's size, and its pages that are not in a hole. */
async function dataOf(path: string): Promise<{ bytes: number; pages: PageSet }> {
  const pages = new PageSet();
  for (const range of await dataRanges(path)) pages.add(...pagesOf(range));
  return { bytes: (await stat(path)).size, pages };
}

/** Writes an asset under a draft name, since its real one depends on the bytes of its packs. */
async function writeDraft(dir: string, ref: SnapshotRef, path: string): Promise<Manifest> {
  const undo = new Undo();
  try {
    const source = new LocalFile(path);
    undo.add(() => source.close());
    const rawFiles = new Map<PackRef, LocalFile>();
    undo.add(() => Promise.all([...rawFiles.values()].map((file) => file.close())));
    const keep = (frame: Frame, raw: Buffer): Promise<void> => {
      const file = rawFiles.get(frame.pack) ?? new LocalFile(entryPath(dir, 'raw', frame.pack), { writable: true });
      rawFiles.set(frame.pack, file);
      return file.write(frame.rawPage * PAGE_BYTES, raw);
    };
    const packs = new PackWriter(ref, (pack, bytes) =>
      writeFile(entryPath(dir, 'packs', pack), bytes, { mode: 0o644 }),
    );
    const { bytes, pages } = await dataOf(path);
    const read = padded((offset, into) => source.read(offset, into), bytes);
    return await writeSnapshot({ ref, images: [{ name: 'disk', bytes, pages, read, workingSet: [] }], packs, keep });
  } finally {
    await undo.run();
  }
}

/**
 * Two machines may compress one file differently and publish to one bucket. An id that is a hash of the stored bytes
 * keeps either from overwriting packs that the other's manifest cites.
 */
async function buildAsset(dir: string, lineage: string, path: string): Promise<SnapshotRef> {
  await makeEntryFolders(dir, lineage);
  const draft = await writeDraft(dir, `${lineage}/${DRAFT_ID}`, path);
  const hash = createHash('sha256').update(draft.bytes);
  for (const pack of draft.packs) hash.update(await readFile(entryPath(dir, 'packs', pack)));
  const ref: SnapshotRef = `${lineage}/${hash.digest('hex').slice(0, ID_CHARS)}`;
  const renamed = (pack: PackRef): PackRef => `${ref}${pack.slice(draft.ref.length)}`;
  await mapLimit(draft.packs, PACKS_AT_ONCE, async (pack) => {
    for (const kind of ['packs', 'raw'] as const) {
      await syncPath(entryPath(dir, kind, pack));
      await rename(entryPath(dir, kind, pack), entryPath(dir, kind, renamed(pack)));
    }
  });
  const manifest = moveFrames(draft, ref, (frame) => ({ ...frame, pack: renamed(frame.pack) }));
  await replaceFile(entryPath(dir, 'manifests', ref), manifest.bytes);
  for (const kind of ENTRY_KINDS) await syncPath(entryFolder(dir, lineage, kind));
  await syncPath(dirname(entryFolder(dir, lineage, 'raw')));
  return ref;
}
