// What has been written under temporary names, and waits for a commit. A new folder is staged whole, so the entries in it
// have their own names already.
import {
  closeSync,
  constants,
  fchmodSync,
  fstatSync,
  futimesSync,
  lchownSync,
  mkdirSync,
  openSync,
  rmSync,
  type Stats,
  symlinkSync,
  unlinkSync,
  writeSync,
} from 'node:fs';
import { isErrno } from '../../shared/errors.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { childOf, nameOf, parentOf } from '../paths.ts';
import { type FilePiece, type FilesPiece, type Outcome, type Piece, TEMP_PREFIX, type User } from '../protocol.ts';
import { ifSupported, setMode } from './attributes.ts';
import { failureOf, type Root, stampOf } from './root.ts';

const CREATE_FLAGS = constants.O_WRONLY | constants.O_CREAT | constants.O_EXCL;
const APPEND_FLAGS = constants.O_WRONLY | constants.O_APPEND | constants.O_NOFOLLOW;
export const COLLISION = 'its name differs from another only in a way that this file system ignores';

/**
 * Makes a new file of `length` bytes of the body, and gives its stamp. If anything is amiss it leaves no file and gives
 * nothing, and the ordinary way then writes the file or says why it cannot.
 */
export type QuickWrite = (
  path: string,
  from: number,
  length: number,
  mode: number,
  modifiedMs: number | null,
) => string | undefined;
/** Gives the `QuickWrite` for one call's body. */
export type QuickWriter = (body: Buffer, owner: User | undefined) => QuickWrite;

function finish(fd: number, { mode, modifiedMs }: { mode: number; modifiedMs?: number }): Stats {
  if (modifiedMs !== undefined) ifSupported(() => futimesSync(fd, modifiedMs / SECOND_MS, modifiedMs / SECOND_MS));
  const stats = fstatSync(fd);
  if ((stats.mode & 0o777) === mode) return stats;
  ifSupported(() => fchmodSync(fd, mode));
  return fstatSync(fd);
}

export class StagingArea {
  /** The stamp of the file that was changed last. */
  newestStamp = '';
  readonly #root: Root;
  readonly #owner: User | undefined;
  readonly #quickWriter: QuickWriter | undefined;
  readonly #temporaries = new Set<string>();
  readonly #folders = new Set<string>();
  readonly #files = new Set<string>();
  /** Files that are not in `#files` yet. Most are never asked for by name, and joining their paths takes time. */
  readonly #unlisted: { folder: string; names: string[] }[] = [];

  constructor(root: Root, owner: User | undefined, quickWriter: QuickWriter | undefined) {
    this.#root = root;
    this.#owner = owner;
    this.#quickWriter = quickWriter;
  }

  get size(): number {
    return this.#unlisted.reduce((sum, { names }) => sum + names.length, this.#files.size + this.#folders.size);
  }

  files(): Set<string> {
    for (const { folder, names } of this.#unlisted.splice(0)) {
      for (const name of names) this.#files.add(childOf(folder, name));
    }
    return this.#files;
  }

  paths(): string[] {
    return [...this.files(), ...this.#folders];
  }

  stage(pieces: Piece[], body: Buffer): Outcome[] {
    const outcomes: Outcome[] = [];
    let offset = 0;
    for (const piece of pieces) {
      if (piece.kind === 'files') offset = this.#stageFiles(piece, body, offset, outcomes);
      else {
        outcomes.push(this.#tryStage(piece, body, offset));
        if (piece.kind === 'file' || piece.kind === 'more') offset += piece.length;
      }
    }
    return outcomes;
  }

  /** It has been renamed into place, so it is not to be discarded. */
  release(at: string): void {
    this.#temporaries.delete(at);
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
    this.#folders.clear();
    this.#files.clear();
    this.#unlisted.length = 0;
  }

  /** A staged folder is one that was made here, so no link can stand in for it, however names are folded. */
  place(at: string): string {
    if (this.#folders.has(parentOf(at))) return this.#root.join(at);
    if (!nameOf(at).startsWith(TEMP_PREFIX)) throw new Error('its folder could not be made');
    const path = this.#root.resolve(at);
    this.#temporaries.add(at);
    return path;
  }

  /** Adds to `outcomes`, and gives the offset after the files. A first sync spends most of its time in this loop. */
  #stageFiles(
    { at, names, lengths, modes, modifiedMs }: FilesPiece,
    body: Buffer,
    from: number,
    outcomes: Outcome[],
  ): number {
    const quickWrite = this.#folders.has(at) ? this.#quickWriter?.(body, this.#owner) : undefined;
    const prefix = `${this.#root.join(at)}/`;
    const written: string[] = [];
    let offset = from;
    for (let index = 0; index < names.length; index++) {
      const name = names[index] as string;
      const length = lengths[index] as number;
      const mode = modes[index] as number;
      const timeMs = modifiedMs[index] ?? null;
      const stamp = quickWrite?.(prefix + name, offset, length, mode, timeMs);
      if (stamp) {
        written.push(name);
        this.newestStamp = stamp;
        outcomes.push(stamp);
      } else {
        const last = { mode, modifiedMs: timeMs ?? undefined };
        outcomes.push(this.#tryStage({ kind: 'file', at: childOf(at, name), length, last }, body, offset));
      }
      offset += length;
    }
    this.#unlisted.push({ folder: at, names: written });
    return offset;
  }

  #tryStage(piece: Exclude<Piece, FilesPiece>, body: Buffer, from: number): Outcome {
    try {
      return this.#stage(piece, body, from);
    } catch (error) {
      return isErrno(error, 'EEXIST') ? { reason: COLLISION } : failureOf(error);
    }
  }

  #stage(piece: Exclude<Piece, FilesPiece>, body: Buffer, from: number): string {
    // Later pieces are on their way before the first has failed, and their name may lead to another's file.
    const isLater = piece.kind === 'more' || piece.kind === 'drop';
    if (isLater && !this.#files.delete(piece.at)) throw new Error('an earlier part of it could not be written');
    const path = this.place(piece.at);
    if (piece.kind === 'folder') {
      mkdirSync(path, piece.mode);
      this.#folders.add(piece.at);
      this.#setOwner(path);
      ifSupported(() => setMode(path, piece.mode));
    } else if (piece.kind === 'link') {
      symlinkSync(piece.target, path);
      this.#setOwner(path);
    } else if (piece.kind === 'drop') unlinkSync(path);
    else return this.#write(piece, path, body, from, from + piece.length);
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
        this.newestStamp = stampOf(last ? finish(fd, last) : fstatSync(fd));
      } finally {
        closeSync(fd);
      }
    } catch (error) {
      unlinkSync(path);
      throw error;
    }
    this.#files.add(at);
    return this.newestStamp;
  }
}
