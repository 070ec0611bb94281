import { MIB } from '../shared/units.ts';
import { batches } from './batches.ts';
import type { Folder } from './folder/folder.ts';
import { charsOf } from './folder/scanner.ts';
import { IgnoreRules } from './ignore-rules.ts';
import { parentOf, parentsOf, takeWithin } from './paths.ts';
import { withExecutable } from './permissions.ts';
import {
  CALL_CHARS_MAX,
  ENTRIES_MAX,
  type Entry,
  type Failure,
  type FileEntry,
  type Filter,
  IGNORE_CHARS_MAX,
  isFailure,
  type Replica,
  type Row,
  type Slice,
  TOPS_MAX,
  TREE_CHARS_MAX,
} from './protocol.ts';
import { protocolError, type RemoteFolder } from './remote.ts';
import type { Agreed } from './state.ts';
import { SyncError, type SyncSide } from './types.ts';

const HASH_CALL_BYTES = 64 * MIB;

export const SIDES = ['local', 'remote'] as const;
export const otherThan = (side: SyncSide): SyncSide => (side === 'local' ? 'remote' : 'local');

export function rootVanished(side: SyncSide, how: string): SyncError {
  const advice = 'Put it back, or use --reset to merge the folders afresh.';
  return new SyncError('root_vanished', `The sync stopped, because the ${side} folder ${how}. ${advice}`);
}

function isUnchanged(before: Entry | undefined, after: Entry): boolean {
  if (before?.kind === 'file' && after.kind === 'file')
    return before.stamp === after.stamp && before.size === after.size;
  if (before?.kind === 'link' && after.kind === 'link') return before.target === after.target;
  if (before?.kind === 'folder' && after.kind === 'folder') return before.mode === after.mode;
  return (before?.kind ?? 'ignored') === after.kind;
}

/** What the engine knows of one folder. */
export class Side<R extends Replica = Replica> {
  readonly name: SyncSide;
  readonly replica: R;
  readonly entries = new Map<string, Entry>();
  readonly rules: IgnoreRules;
  /** Paths for the next scan, besides those that the folder's watcher has. */
  readonly stale = new Set(['']);
  /** The root's identity at the last scan. */
  root: string | undefined;
  /** The side's clock, and the version of what Git tracks there, at the last scan. */
  nowMs = 0;
  gitVersion: number | undefined;
  #chars = 0;

  constructor(name: SyncSide, replica: R, filter: Filter) {
    this.name = name;
    this.replica = replica;
    this.rules = new IgnoreRules(filter);
  }

  isFolder(path: string): boolean {
    return path === '' || this.entries.get(path)?.kind === 'folder';
  }

  set(path: string, entry: Entry | undefined): void {
    const old = this.entries.get(path);
    this.#chars += (entry ? charsOf([path, entry]) : 0) - (old ? charsOf([path, old]) : 0);
    if (entry) this.entries.set(path, entry);
    else this.entries.delete(path);
  }

  /** Forgets what is at or below `tops`, and gives it. */
  forget(tops: Set<string>): Map<string, Entry> {
    const taken = takeWithin(this.entries, tops, (top) => this.isFolder(top));
    for (const row of taken) this.#chars -= charsOf(row);
    this.rules.forget(tops);
    return taken;
  }

  /** Scans what may have changed, and says whether anything had. */
  async refresh(agreed: Map<string, Agreed>, signal: AbortSignal): Promise<boolean> {
    const paths = [...this.stale];
    this.stale.clear();
    let page = await this.replica.scan(paths.length > TOPS_MAX || paths.join().length > CALL_CHARS_MAX ? [''] : paths);
    const before = this.forget(new Set(page.tops));
    let changed = false;
    for (let rows = 0; ; page = await this.replica.scan()) {
      signal.throwIfAborted();
      if (page.root === null) throw rootVanished(this.name, 'is gone');
      if (page.more && page.rows.length === 0) throw protocolError('a scan does not end');
      for (const row of page.rows) {
        changed = this.#add(row, before.get(row[0]), agreed.get(row[0])) || changed;
        before.delete(row[0]);
        this.#checkSize(rows++);
      }
      if (!page.more) break;
    }
    // Another folder at the same path has none of the old one's watches.
    const isAnother = this.root !== undefined && this.root !== page.root && !paths.includes('');
    this.root = page.root;
    this.nowMs = page.nowMs ?? 0;
    this.gitVersion = page.gitVersion;
    changed ||= [...before.values()].some(({ kind }) => kind !== 'ignored');
    if (!isAnother) return changed;
    this.stale.add('');
    return (await this.refresh(agreed, signal)) || changed;
  }

  /** Has later scans list these files even if they are ignored, and marks as stale what that changes. */
  async include(paths: Set<string>): Promise<void> {
    const { rules } = this;
    const differing = [...paths, ...rules.included].filter((path) => paths.has(path) !== rules.included.has(path));
    if (differing.length === 0) return;
    const calls = [...batches(paths, ({ length }) => ({ chars: length, bytes: 0 }), { bytesMax: 0 })];
    for (const [index, call] of (calls.length > 0 ? calls : [[]]).entries())
      await this.replica.include(call, index === 0);
    rules.include(paths, true);
    for (const path of differing) {
      const hiddenFolder = [...parentsOf(path)].findLast((folder) => rules.hides(folder, true));
      if (hiddenFolder || rules.hides(path)) this.stale.add(hiddenFolder ?? path);
    }
  }

  /** A file that cannot be hashed is unusable until it is scanned again. */
  async hash(
    files: [string, FileEntry][],
    onFailure: (path: string, failure: Failure) => void,
    signal: AbortSignal,
  ): Promise<void> {
    const sizeOf = ([path, { size }]: [string, FileEntry]) => ({ chars: path.length, bytes: size });
    for (const batch of batches(files, sizeOf, { bytesMax: HASH_CALL_BYTES })) {
      signal.throwIfAborted();
      const outcomes = await this.replica.hash(batch.map(([path, { stamp, size }]): Slice => [path, stamp, 0, size]));
      for (const [index, [path, entry]] of batch.entries()) {
        const outcome = outcomes[index];
        if (!isFailure(outcome)) entry.hash = outcome;
        else {
          this.set(path, { kind: 'unusable', reason: outcome.reason });
          onFailure(path, outcome);
        }
      }
    }
  }

  #add([path, found, rules]: Row, before: Entry | undefined, agreed: Agreed | undefined): boolean {
    if (!this.isFolder(parentOf(path))) {
      // The scan began in a folder that the engine had removed, and that is back.
      if (this.stale.size <= TOPS_MAX) this.stale.add(parentOf(path));
      return false;
    }
    if (this.entries.has(path)) throw protocolError('a path is listed twice');
    if (rules) this.rules.add(path, rules);
    if (path === '') return false;
    const unchanged = isUnchanged(before, found);
    let entry = found;
    if (found.kind === 'file' && agreed?.kind === 'file' && agreed[this.name] === found.stamp) {
      // The agreed permissions stand in for any that the file system cannot store.
      const mode = agreed.modes?.[this.name] ?? withExecutable(found.mode, agreed.exec === true);
      if (agreed.size === found.size) entry = { ...found, mode, hash: agreed.hash };
    } else if (found.kind === 'file' && unchanged) entry = before as Entry;
    this.set(path, entry);
    return !unchanged;
  }

  #checkSize(rows: number): void {
    let limit: string | undefined;
    if (Math.max(rows, this.entries.size) > ENTRIES_MAX) limit = `${ENTRIES_MAX} entries`;
    else if (this.#chars > TREE_CHARS_MAX) limit = `${TREE_CHARS_MAX / MIB} MiB of paths`;
    else if (this.rules.chars > IGNORE_CHARS_MAX) limit = `${IGNORE_CHARS_MAX / MIB} MiB of .gitignore files`;
    if (limit) throw new SyncError('too_large', `The ${this.name} folder has more than ${limit}. Exclude some of it.`);
  }
}

export type Sides = Record<SyncSide, Side>;

/** The two sides, each with the folder that it stands for. */
export interface Replicas {
  local: Side<Folder>;
  remote: Side<RemoteFolder>;
}
