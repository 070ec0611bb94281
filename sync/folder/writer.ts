// Nothing is written in place. It is staged under a temporary name beside its target, and renamed there only if the
// target is still what the plan saw. A new folder is staged whole, so all of its files cost one rename.
// What is staged is flushed before it is renamed, and each folder that changed is flushed before a commit answers.
import {
  closeSync,
  constants,
  fchmodSync,
  fstatSync,
  futimesSync,
  lchownSync,
  lstatSync,
  lutimesSync,
  mkdirSync,
  openSync,
  readdirSync,
  readlinkSync,
  renameSync,
  rmdirSync,
  rmSync,
  type Stats,
  symlinkSync,
  unlinkSync,
  writeSync,
} from 'node:fs';
import { isErrno } from '../../shared/errors.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { nameOf, parentOf } from '../paths.ts';
import {
  type Content,
  type FilePiece,
  isFailure,
  type Outcome,
  type Piece,
  type Step,
  TEMP_PREFIX,
  type Time,
  type User,
} from '../protocol.ts';
import { FLUSHES_MAX, type FlushAll, flushPath } from './flush.ts';
import { Changed, failureOf, type Root, stampOf, tickAfter } from './root.ts';
import { READ_FLAGS } from './scanner.ts';

const CREATE_FLAGS = constants.O_WRONLY | constants.O_CREAT | constants.O_EXCL;
const APPEND_FLAGS = constants.O_WRONLY | constants.O_APPEND | constants.O_NOFOLLOW;
const COLLISION = 'its name differs from another only in a way that this file system ignores';

/** The gap between the times of files that arrive together. A full batch spans less than the wait before its renames. */
const RANK_STEP_MS = 0.002;

/** Some file systems, such as a mounted bucket, store no permissions, owners or times. The contents still count. */
function ifSupported(change: () => void): void {
  try {
    change();
  } catch (error) {
    if (!isErrno(error, 'EPERM', 'ENOTSUP', 'ENOSYS')) throw error;
  }
}

/** A folder keeps its set-group-id and sticky bits, and a file loses its set-id bits. A link is never followed. */
function setMode(path: string, mode: number): Stats {
  const fd = openSync(path, READ_FLAGS);
  try {
    const stats = fstatSync(fd);
    if ((stats.mode & 0o777) === mode) return stats;
    fchmodSync(fd, mode | (stats.isDirectory() ? stats.mode & 0o3000 : 0));
    return fstatSync(fd);
  } finally {
    closeSync(fd);
  }
}

function finish(fd: number, { mode, modifiedMs }: { mode: number; modifiedMs?: number }): Stats {
  if (modifiedMs !== undefined) ifSupported(() => futimesSync(fd, modifiedMs / SECOND_MS, modifiedMs / SECOND_MS));
  const stats = fstatSync(fd);
  if ((stats.mode & 0o777) === mode) return stats;
  ifSupported(() => fchmodSync(fd, mode));
  return fstatSync(fd);
}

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
  readonly #root: Root;
  readonly #flushAll: FlushAll;
  readonly #owner: User | undefined;
  readonly #temporaries = new Set<string>();
  readonly #stagedFolders = new Set<string>();
  readonly #stagedFiles = new Set<string>();
  #newestStamp = '';

  constructor(root: Root, flushAll: FlushAll, owner?: User) {
    this.#root = root;
    this.#flushAll = flushAll;
    this.#owner = owner;
  }

  stage(pieces: Piece[], body: Buffer): Outcome[] {
    let offset = 0;
    return pieces.map((piece) => {
      const from = offset;
      if (piece.kind === 'file' || piece.kind === 'more') offset += piece.length;
      try {
        return this.#stage(piece, body, from, offset);
      } catch (error) {
        return isErrno(error, 'EEXIST') ? { reason: COLLISION } : failureOf(error);
      }
    });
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
      await this.#flush([...this.#stagedFiles, ...this.#stagedFolders]);
      takeWhile(['take']);
      takeWhile(['date', 'touch']);
      await tickAfter(this.#newestStamp);
      takeWhile(['put', 'remove', 'chmod']);
    } finally {
      this.discard();
    }
    const done = steps.filter((_, index) => !isFailure(outcomes[index]));
    await this.#flush(done.flatMap(changedBy));
    return outcomes;
  }

  async #flush(paths: string[]): Promise<void> {
    const distinct = new Set(paths);
    try {
      if (distinct.size > FLUSHES_MAX) return await this.#flushAll(this.#root.path);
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
    const all = [...distinct];
    while (all.length > 0) await Promise.all(all.splice(0, FLUSHES_MAX).map(flushOne));
  }

  discard(): void {
    this.#root.forgetChecks();
    for (const at of this.#temporaries) {
      try {
        rmSync(this.#root.resolve(at), { recursive: true, force: true });
      } catch {
        // The next scan of its folder removes it.
      }
    }
    this.#temporaries.clear();
    this.#stagedFolders.clear();
    this.#stagedFiles.clear();
  }

  /** A staged folder is one that was made here, so no link can stand in for it, however names are folded. */
  #place(at: string): string {
    if (this.#stagedFolders.has(parentOf(at))) return this.#root.join(at);
    if (!nameOf(at).startsWith(TEMP_PREFIX)) throw new Error('its folder could not be made');
    const path = this.#root.resolve(at);
    this.#temporaries.add(at);
    return path;
  }

  #stage(piece: Piece, body: Buffer, from: number, to: number): string {
    // Later pieces are on their way before the first has failed, and their name may lead to another's file.
    const isLater = piece.kind === 'more' || piece.kind === 'drop';
    if (isLater && !this.#stagedFiles.delete(piece.at)) throw new Error('an earlier part of it could not be written');
    const path = this.#place(piece.at);
    if (piece.kind === 'folder') {
      mkdirSync(path, piece.mode);
      this.#stagedFolders.add(piece.at);
      this.#setOwner(path);
      ifSupported(() => setMode(path, piece.mode));
    } else if (piece.kind === 'link') {
      symlinkSync(piece.target, path);
      this.#setOwner(path);
    } else if (piece.kind === 'drop') unlinkSync(path);
    else return this.#write(piece, path, body, from, to);
    return '';
  }

  #setOwner(path: string): void {
    const owner = this.#owner;
    if (owner) ifSupported(() => lchownSync(path, owner.uid, owner.gid));
  }

  #write({ kind, at, last }: FilePiece, path: string, body: Buffer, from: number, to: number): string {
    const fd = kind === 'file' ? openSync(path, CREATE_FLAGS, last?.mode ?? 0o600) : openSync(path, APPEND_FLAGS);
    try {
      try {
        for (let offset = from; offset < to; ) offset += writeSync(fd, body, offset, to - offset);
        if (kind === 'file') this.#setOwner(path);
        this.#newestStamp = stampOf(last ? finish(fd, last) : fstatSync(fd));
      } finally {
        closeSync(fd);
      }
    } catch (error) {
      unlinkSync(path);
      throw error;
    }
    this.#stagedFiles.add(at);
    return this.#newestStamp;
  }

  #take(step: Step, nowMs: number): string {
    if (step.do === 'date') {
      if (!this.#stagedFiles.has(step.at)) throw new Changed();
      return this.#setTime(this.#place(step.at), step.time, nowMs);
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
    const staged = this.#place(step.at);
    if (find(staged)) throw new Error(COLLISION);
    renameSync(path, staged);
    if (!stampAfter(found, find(staged))) {
      renameSync(staged, path);
      throw new Changed();
    }
    ifSupported(() => setMode(staged, step.mode));
    this.#stagedFiles.add(step.at);
    return '';
  }

  #setTime(path: string, time: Time, nowMs: number): string {
    const seconds = ('rank' in time ? nowMs + time.rank * RANK_STEP_MS : time.modifiedMs) / SECOND_MS;
    ifSupported(() => lutimesSync(path, seconds, seconds));
    this.#newestStamp = stampOf(lstatSync(path));
    return this.#newestStamp;
  }

  #put(step: Step & { do: 'put' }, path: string): string {
    const temporary = this.#place(step.at);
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
    this.#temporaries.delete(step.at);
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
