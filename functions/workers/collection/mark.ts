// The mark reads and never writes. It rests on an order, and on no clock:
//   1. List the objects. An upload pins before its first pack, so the pin of everything listed can be seen.
//   2. Find the live pins.
//   3. Fetch their manifests, whether or not they were listed. One that is still absent belongs to an upload that has
//      not committed, whose sandbox therefore held the snapshot that it builds on throughout step 2.
import { createHash } from 'node:crypto';
import { mapLimit } from '../../../shared/async.ts';
import { TorporError } from '../../../shared/errors.ts';
import { findManifest } from '../../../shared/snapshots/fetch-manifest.ts';
import { type PackRef, packKey, writerOf } from '../../../shared/snapshots/keys.ts';
import { lineageOf, type SnapshotRef } from '../../../shared/snapshots/ref.ts';
import { KIB, MIB } from '../../../shared/units.ts';
import { getHolder, type Holder, isCheckpoint } from '../../control/store/holders.ts';
import { type ClassifiedPins, classifyPins, committedRefsOf, type LivePin } from './live-pins.ts';
import { type LineageObject, objectsOf, type Store } from './objects.ts';
import { PageUsage } from './page-usage.ts';

const MANIFESTS_AT_ONCE = 8;
/** Packs then hold at most 1.67 times the live bytes, which leaves room for the manifests under a factor of two. */
const REWRITE_BELOW_LIVE_SHARE = 0.6;
const REWRITE_GAIN_MIN_BYTES = 32 * KIB;
/** For one compaction. What is left over waits for the next. */
const REWRITE_MAX_BYTES = 512 * MIB;
const REWRITE_PACKS_MAX = 1000;

export interface CompactionPlan {
  /** Oldest first. */
  packs: PackRef[];
  deadBytes: number;
  usage: PageUsage;
  /** Every snapshot that cites one of the packs, with the ids of its holders. */
  snapshots: Map<SnapshotRef, string[]>;
}

export interface Plan extends ClassifiedPins {
  startedAt: number;
  objects: LineageObject[];
  garbage: LineageObject[];
  compaction?: CompactionPlan;
}

interface Snapshot {
  ref: SnapshotRef;
  pins: LivePin[];
  /** Whether all its holders can be pointed at a copy. */
  canMove: boolean;
}

interface Citations extends Snapshot {
  /** In its own lineage. */
  packs: PackRef[];
  manifestBytes: number;
}

/** Since when `ref` has been this holder's snapshot without any host using it, or `undefined` if one may be. */
export function unownedSince(holder: Holder, ref: SnapshotRef): number | undefined {
  if (holder.saved?.ref !== ref) return undefined;
  if (isCheckpoint(holder)) return holder.status === 'ready' ? (holder.ready_at ?? holder.created_at) : undefined;
  return holder.status === 'paused' && !holder.owner ? (holder.paused_at ?? holder.created_at) : undefined;
}

/** Only holders that no host has used for the grace period are moved, because a move invalidates their host's cache. */
function snapshotsOf(live: LivePin[], unownedBefore: number): Snapshot[] {
  const snapshots = new Map<SnapshotRef, Snapshot>();
  for (const pin of live) {
    const snapshot = snapshots.get(pin.ref) ?? { ref: pin.ref, pins: [], canMove: true };
    snapshots.set(pin.ref, snapshot);
    snapshot.pins.push(pin);
    const since = pin.item && unownedSince(pin.item, pin.ref);
    snapshot.canMove &&= since !== undefined && since <= unownedBefore;
  }
  return [...snapshots.values()];
}

/** Objects never change, so while this stays the same a mark gives the same plan. */
export function fingerprintOf(objects: LineageObject[], live: LivePin[], unownedBefore: number): string {
  const snapshots = snapshotsOf(live, unownedBefore).map(({ ref, canMove }) => `${ref} ${canMove}`);
  const lines = [...objects.map(({ key }) => key), ...snapshots].sort();
  return createHash('sha256').update(lines.join('\n')).digest('hex');
}

/** Throws if a holder counts on a snapshot that lacks a part. It is read again, as it may have moved on since. */
async function refuseIfCommitted({ table }: Store, { ref, pins }: Snapshot, lacking: string): Promise<void> {
  for (const { holder, item } of pins) {
    if (!item || !committedRefsOf(item).includes(ref)) continue;
    const newest = await getHolder(table, holder);
    if (newest && committedRefsOf(newest).includes(ref)) {
      throw new TorporError('snapshot_damaged', `${holder} needs snapshot ${ref}, and the bucket lacks ${lacking}.`);
    }
  }
}

async function readCitations(
  store: Store,
  snapshot: Snapshot,
  listed: Set<string>,
  usage: PageUsage,
): Promise<Citations> {
  const manifest = await findManifest(store.bucket, snapshot.ref);
  if (!manifest) {
    await refuseIfCommitted(store, snapshot, 'its manifest');
    return { ...snapshot, packs: [], manifestBytes: 0 };
  }
  const packs = manifest.packs.filter((pack) => lineageOf(pack) === lineageOf(snapshot.ref));
  for (const pack of packs.filter((cited) => !listed.has(packKey(cited)))) {
    if (!(await store.bucket.head(packKey(pack)))) await refuseIfCommitted(store, snapshot, `its pack ${pack}`);
  }
  if (snapshot.canMove) usage.add(manifest);
  return { ...snapshot, packs, manifestBytes: manifest.bytes.length };
}

/** A pack that an unmovable snapshot cites would stay anyway, so copying from it could only add bytes. */
function planCompaction(packs: LineageObject[], snapshots: Citations[], usage: PageUsage): CompactionPlan | undefined {
  const fixed = new Set(snapshots.flatMap((snapshot) => (snapshot.canMove ? [] : snapshot.packs)));
  const chosen = new Set<PackRef>();
  let readBytes = 0;
  let deadBytes = 0;
  for (const { ref, bytes } of packs) {
    const liveBytes = usage.liveBytesOf(ref);
    if (fixed.has(ref) || liveBytes === 0 || liveBytes >= bytes * REWRITE_BELOW_LIVE_SHARE) continue;
    if (readBytes + bytes > REWRITE_MAX_BYTES || chosen.size === REWRITE_PACKS_MAX) break;
    chosen.add(ref);
    readBytes += bytes;
    deadBytes += bytes - liveBytes;
  }
  const affected = snapshots.filter((snapshot) => snapshot.packs.some((pack) => chosen.has(pack)));
  const manifestBytes = affected.reduce((sum, snapshot) => sum + snapshot.manifestBytes, 0);
  if (deadBytes < Math.max(REWRITE_GAIN_MIN_BYTES, manifestBytes)) return undefined;
  const holders = affected.map(({ ref, pins }) => [ref, pins.map(({ holder }) => holder)] as const);
  return { packs: [...chosen], deadBytes, usage, snapshots: new Map(holders) };
}

/** Throws `snapshot_damaged` or `incompatible_snapshot` when it cannot tell what a holder needs. */
export async function mark(store: Store, lineage: string, graceMs: number): Promise<Plan> {
  const startedAt = Date.now();
  const objects = await objectsOf(store.bucket, lineage);
  const pins = await classifyPins(store, lineage);
  const listed = new Set(objects.map(({ key }) => key));
  const usage = new PageUsage();
  const snapshots = await mapLimit(snapshotsOf(pins.live, startedAt - graceMs), MANIFESTS_AT_ONCE, (snapshot) =>
    readCitations(store, snapshot, listed, usage),
  );

  const pinned = new Set(snapshots.map(({ ref }) => ref));
  const cited = new Set(snapshots.flatMap(({ packs }) => packs));
  const garbage = objects.filter(({ kind, ref }) =>
    kind === 'manifests' ? !pinned.has(ref) : !cited.has(ref) && !pinned.has(writerOf(ref)),
  );
  const packs = objects.filter(({ kind }) => kind === 'packs');
  return { ...pins, startedAt, objects, garbage, compaction: planCompaction(packs, snapshots, usage) };
}
