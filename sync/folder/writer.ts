// Nothing is written in place. It is staged under a temporary name beside its target, and renamed there only if the
// target is still what the plan saw. A new folder is staged whole, so all of its files cost one rename.
// What is staged is flushed before it is renamed, and each folder that changed is flushed before a commit answers.
import {
  lchownSync,
  lstatSync,
  lutimesSync,
  readdirSync,
  readlinkSync,
  renameSync,
  rmdirSync,
  type Stats,
  unlinkSync,
} from 'node:fs';
import { isErrno } from '../../shared/errors.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { nameOf, parentOf } from '../paths.ts';
import { type Content, isFailure, type Outcome, type Step, type Time, type User } from '../protocol.ts';
import { ifSupported, setMode } from './attributes.ts';
import { FLUSHES_MAX, type FlushAll, flushPath } from './flush.ts';
import { Changed, failureOf, type Root, stampOf, tickAfter } from './root.ts';
import { COLLISION, type QuickWriter, StagingArea } from './staging-area.ts';

/** The calls for which a guest has quicker ways than Node's own. */
export interface Disk {
  flushAll: FlushAll;
  quickWriter?: QuickWriter;
}

/** The gap between the times of files that arrive together. A full batch spans less than the wait before its renames. */
const RANK_STEP_MS = 0.002;

/** The paths to flush after a step: the folder in which it changed a name, or the entry whose attributes it set. */
function changedBy(step: Step): string[] {
  if (step.do === 'chmod' || step.do === 'touch') return [step.path];
  // A renamed file gets a `date` step, which names the folder that it has joined.
  return step.do === 'date' ? [parentOf(step.path), step.path] : [parentOf(step.path)];
}

/** A rename or chmod gives a file a new stamp, which counts only if nobody has written to it meanwhile. */
function stampAfter(before: Stats, after: Stats | undefined): string {
  const isSame = after?.isFile() && after.ino === before.ino && after.size === before.size;
  return isSame && after?.mtimeMs === before.mtimeMs ? stampOf(after) : '';
}

const find = (path: string): Stats | undefined => lstatSync(path, { throwIfNoEntry: false });

export class Writer {
  readonly staged: StagingArea;
  readonly #root: Root;
  readonly #flushAll: FlushAll;

  constructor(root: Root, { flushAll, quickWriter }: Disk, owner?: User) {
    this.staged = new StagingArea(root, owner, quickWriter);
    this.#root = root;
    this.#flushAll = flushAll;
  }

  /** `steps` has the takes first, then those that set times, and then the rest. */
  async commit(steps: Step[]): Promise<Outcome[]> {
    const outcomes: Outcome[] = [];
    const takeWhile = (kinds: Step['do'][]): void => {
      this.#root.forgetChecks();
      // The clock is rounded up, so that no file that is there already has a later time.
      const nowMs = Date.now() + 1;
      for (let step = steps[outcomes.length]; step && kinds.includes(step.do); step = steps[outcomes.length]) {
        try {
          outcomes.push(this.#take(step, nowMs));
        } catch (error) {
          outcomes.push(failureOf(error));
        }
      }
    };
    try {
      await this.#flush(this.staged.size, () => this.staged.paths());
      takeWhile(['take']);
      takeWhile(['date', 'touch']);
      await tickAfter(this.staged.newestStamp);
      takeWhile(['put', 'remove', 'chmod']);
    } finally {
      this.staged.discard();
    }
    const done = steps.filter((_, index) => !isFailure(outcomes[index]));
    const changed = new Set(done.flatMap(changedBy));
    await this.#flush(changed.size, () => [...changed]);
    return outcomes;
  }

  /** The paths are listed only if they are flushed one by one. */
  async #flush(count: number, listPaths: () => string[]): Promise<void> {
    try {
      if (count > FLUSHES_MAX) return await this.#flushAll(this.#root.path);
    } catch (error) {
      // A small container may have no `sync` program.
      if (!isErrno(error, 'ENOENT')) throw error;
    }
    this.#root.forgetChecks();
    const flushOne = async (path: string): Promise<void> => {
      try {
        await flushPath(this.#root.resolve(path));
      } catch (error) {
        // A link cannot be opened, and is flushed with its folder. What has gone since needs no flush.
        if (!failureOf(error).changed) throw error;
      }
    };
    const all = listPaths();
    while (all.length > 0) await Promise.all(all.splice(0, FLUSHES_MAX).map(flushOne));
  }

  #take(step: Step, nowMs: number): string {
    if (step.do === 'date') {
      if (!this.staged.files().has(step.at)) throw new Changed();
      return this.#setTime(this.staged.place(step.at), step.time, nowMs);
    }
    const path = this.#root.resolve(step.path);
    if (step.do === 'put') return this.#put(step, path);
    const found = this.#expect(step.path, step.old) as Stats;
    if (step.do === 'chmod') return stampAfter(found, setMode(path, step.mode));
    if (step.do === 'touch') return this.#setTime(path, step.time, nowMs);
    if (step.do === 'remove') {
      this.#remove(path, found);
      return '';
    }
    const staged = this.staged.place(step.at);
    if (find(staged)) throw new Error(COLLISION);
    renameSync(path, staged);
    if (!stampAfter(found, find(staged))) {
      renameSync(staged, path);
      throw new Changed();
    }
    ifSupported(() => setMode(staged, step.mode));
    this.staged.files().add(step.at);
    return '';
  }

  #setTime(path: string, time: Time, nowMs: number): string {
    const seconds = ('rank' in time ? nowMs + time.rank * RANK_STEP_MS : time.modifiedMs) / SECOND_MS;
    ifSupported(() => lutimesSync(path, seconds, seconds));
    this.staged.newestStamp = stampOf(lstatSync(path));
    return this.staged.newestStamp;
  }

  #put(step: Step & { do: 'put' }, path: string): string {
    const temporary = this.staged.place(step.at);
    const staged = lstatSync(temporary);
    const present = step.old?.kind === 'file' && staged.isFile() ? find(path) : undefined;
    if (present?.isFile() && process.getuid?.() === 0 && (present.uid !== staged.uid || present.gid !== staged.gid)) {
      lchownSync(temporary, present.uid, present.gid);
    }
    const kept = step.keepAs && this.#root.resolve(step.keepAs);
    if (kept && find(kept)) throw new Changed();
    // No call renames on a condition, so the check comes as late as it can.
    const found = this.#expect(step.path, step.old);
    if (kept) {
      renameSync(path, kept);
      this.#root.forgetChecks();
    } else if (found && (found.isDirectory() || staged.isDirectory())) this.#remove(path, found);
    renameSync(temporary, path);
    this.staged.release(step.at);
    return staged.isFile() ? stampAfter(staged, find(path)) : '';
  }

  #remove(path: string, found: Stats): void {
    if (found.isDirectory()) {
      rmdirSync(path);
      this.#root.forgetChecks();
    } else unlinkSync(path);
  }

  #expect(path: string, old: Content | undefined): Stats | undefined {
    const found = find(this.#root.join(path));
    if (!found && !old) return undefined;
    if (found && !old && !readdirSync(this.#root.join(parentOf(path))).includes(nameOf(path))) {
      throw new Error(COLLISION);
    }
    if (old?.kind === 'file' && found?.isFile() && stampOf(found) === old.stamp) return found;
    if (old?.kind === 'folder' && found?.isDirectory()) return found;
    if (old?.kind === 'link' && found?.isSymbolicLink() && readlinkSync(this.#root.join(path)) === old.target) {
      return found;
    }
    throw new Changed();
  }
}
