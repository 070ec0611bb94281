// Modification times. `make` takes a source for built if it is not newer than its output, and a source can be edited on
// one side before the other side builds its last version. So a file keeps its time only if nothing on the side that it
// arrives at can have been built since. Otherwise it gets the moment of its arrival, by that side's clock, and files that
// arrive together keep their order.
import { batches } from './batches.ts';
import { firstMsOf, sameBytes } from './compare.ts';
import { gitFolderOf } from './ignore-rules.ts';
import type { Op, PlannedTime, Put, Touch } from './ops.ts';
import { nameOf } from './paths.ts';
import { BODY_BYTES_MAX, type FileEntry, modifiedMsOf, type Slice, TEMP_PREFIX } from './protocol.ts';
import { otherThan, SIDES, type Side, type Sides } from './side.ts';
import type { Agreed } from './state.ts';
import type { SyncSide } from './types.ts';

const MAKEFILE = /^(GNUmakefile|[Mm]akefile|build\.ninja)$/;
/** A NUL byte this near the start marks a file as binary. */
const SAMPLE_BYTES = 512;

type Timed = (Put | Touch) & { time: PlannedTime };

async function binariesAmong({ entries, replica }: Side, paths: string[]): Promise<string[]> {
  const slices = paths.flatMap((path): Slice[] => {
    const entry = entries.get(path);
    return entry?.kind === 'file' ? [[path, entry.stamp, 0, Math.min(entry.size, SAMPLE_BYTES)]] : [];
  });
  const binaries: string[] = [];
  const sizeOf = ([path, , , length]: Slice) => ({ chars: path.length, bytes: length });
  for (const batch of batches(slices, sizeOf, { bytesMax: BODY_BYTES_MAX })) {
    const { body } = await replica.read(batch);
    let offset = 0;
    for (const [path, , , length] of batch) {
      if (body.subarray(offset, offset + length).includes(0)) binaries.push(path);
      offset += length;
    }
  }
  return binaries;
}

const compare = (one: number, other: number): number => (one === other ? 0 : one < other ? -1 : 1);

/** Chooses the times for one plan. */
export class MtimePlanner {
  readonly #sides: Sides;
  readonly #agreed: Map<string, Agreed>;
  readonly #knowsIgnored: boolean;
  readonly #lastBuilds: Partial<Record<SyncSide, number>> = {};

  /** `knowsIgnored` says that the sides' entries for ignored files are up to date. */
  constructor(sides: Sides, agreed: Map<string, Agreed>, knowsIgnored: boolean) {
    this.#sides = sides;
    this.#agreed = agreed;
    this.#knowsIgnored = knowsIgnored;
  }

  /** A time in the side's future is not kept either, since an edit made there would look older. */
  readonly mayKeep = (side: SyncSide, modifiedMs: number): boolean => {
    if (!this.#knowsIgnored || !(modifiedMs >= 0 && modifiedMs <= this.#sides[side].nowMs)) return false;
    this.#lastBuilds[side] ??= this.#lastBuildOn(side);
    return modifiedMs > this.#lastBuilds[side];
  };

  /** Gives each file a time, and orders the ops so that new times are handed out oldest first, across batches too. */
  async schedule(ops: Op[]): Promise<Op[]> {
    const scheduled: Op[][] = [];
    for (const side of SIDES) {
      const own = ops.filter((op) => op.side === side).map((op) => this.#withTime(op));
      const timed = own.filter((op): op is Timed => 'time' in op);
      timed.sort((one, other) => compare(one.time.modifiedMs, other.time.modifiedMs));
      // Whatever was newer than a file that gets a new time has to stay newer.
      const firstLate = timed.find(({ time }) => !time.isKept)?.time.modifiedMs ?? Number.POSITIVE_INFINITY;
      const late = timed.filter(({ time }) => time.modifiedMs >= firstLate);
      for (const op of late) op.time.isKept = false;
      const crossed = await this.#orderCrossing(side, timed);
      const last = new Set<Op>(crossed ?? late);
      const others = own.filter((op) => !last.has(op));
      scheduled.push(
        others.filter((op) => op.do !== 'remove'),
        [...last],
        others.filter((op) => op.do === 'remove'),
      );
    }
    return scheduled.flat();
  }

  /** Changed contents always get a new time, since they may have been built outside the folder. */
  #withTime(op: Op): Op {
    if (op.do !== 'put' || op.entry.kind !== 'file') return op;
    const modifiedMs = modifiedMsOf(op.entry.stamp) || 0;
    return { ...op, time: { modifiedMs, isKept: !op.old && this.mayKeep(op.side, modifiedMs) } };
  }

  /** The latest time at which something on the side may have been built there. */
  #lastBuildOn(side: SyncSide): number {
    let last = Number.NEGATIVE_INFINITY;
    for (const [path, entry] of this.#sides[side].entries) {
      if (entry.kind !== 'file' && entry.kind !== 'ignored') continue;
      const base = this.#agreed.get(path);
      const isCopy = entry.kind === 'file' && base?.kind === 'file' && base.copy === side && base[side] === entry.stamp;
      if (isCopy || gitFolderOf(path) || nameOf(path).startsWith(TEMP_PREFIX)) continue;
      // An ignored folder is not looked into.
      const modifiedMs = entry.kind === 'file' ? modifiedMsOf(entry.stamp) : entry.modifiedMs;
      last = Math.max(last, modifiedMs ?? Number.POSITIVE_INFINITY);
    }
    return last;
  }

  /**
   * When an output that is synced arrives at a side where its source has been edited meanwhile, the output must not be
   * the newer. Times cannot tell that from a source that arrives where its output has been rebuilt. So when a project
   * with a makefile has changes on both sides, they all get new times, likely outputs first: binary files, and then
   * files by how lately their path first appeared.
   */
  async #orderCrossing(side: SyncSide, arriving: Timed[]): Promise<Timed[] | undefined> {
    const { entries } = this.#sides[side];
    if (arriving.length === 0 || ![...entries.keys()].some((path) => MAKEFILE.test(nameOf(path)))) return undefined;
    const written = new Set(arriving.flatMap((op) => [op.path, op.do === 'put' ? op.from?.path : undefined]));
    const edited = [...this.#agreed].flatMap(([path, base]): Timed[] => {
      const old = entries.get(path);
      if (old?.kind !== 'file' || base.kind !== 'file' || sameBytes(old, base)) return [];
      if (written.has(path) || gitFolderOf(path)) return [];
      return [{ do: 'touch', side, path, old: old as FileEntry, time: { modifiedMs: 0, isKept: false } }];
    });
    if (edited.length === 0) return undefined;

    const pathsOf = (ops: Timed[]): string[] => ops.map(({ path }) => path);
    const binaries = new Set([
      ...(await binariesAmong(this.#sides[side], pathsOf(edited))),
      ...(await binariesAmong(this.#sides[otherThan(side)], pathsOf(arriving))),
    ]);
    const all = [...edited, ...arriving].sort(
      (one, other) =>
        Number(binaries.has(other.path)) - Number(binaries.has(one.path)) ||
        compare(firstMsOf(this.#agreed.get(other.path)), firstMsOf(this.#agreed.get(one.path))),
    );
    // The side's own files are older than every arrival as they are.
    const firstArrival = all.findIndex((op) => written.has(op.path));
    return all
      .slice(firstArrival)
      .map((op, place) => Object.assign(op, { time: { modifiedMs: place, isKept: false } }));
  }
}
