import { isUtf8 } from 'node:buffer';
import { closeSync, constants, lstatSync, openSync, readdirSync, readFileSync, readlinkSync, rmSync } from 'node:fs';
import { isErrno } from '../../shared/errors.ts';
import { GIT, IGNORE_FILE, IgnoreRules, textOfRules } from '../ignore-rules.ts';
import { childOf, isWithin, nameOf, parentOf, takeWithin } from '../paths.ts';
import {
  CALL_CHARS_MAX,
  CALL_ITEMS_MAX,
  type Entry,
  FILE_BITS,
  FILE_BYTES_MAX,
  type Filter,
  FOLDER_BITS,
  IGNORE_FILE_BYTES_MAX,
  PATH_CHARS_MAX,
  type Row,
  type ScanPage,
  TOPS_MAX,
  type User,
} from '../protocol.ts';
import { Repositories } from './repositories.ts';
import { failureOf, type Root, stampOf } from './root.ts';
import { Watcher } from './watcher.ts';

export const READ_FLAGS = constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK;

export interface ScanSettings {
  filter: Filter;
  /** Names with this prefix were left by an interrupted write of this sync, and are removed. */
  leftovers?: string;
  /** The file system may find a file by another spelling of its name. */
  foldsNames?: boolean;
  /** If set, the folder is watched, and this is called at most once between two scans. */
  onChange?: () => void;
  /** If set, this process is root and acts for that user, who owns the files that it creates. */
  owner?: User;
}

const unusable = (reason: string): Entry => ({ kind: 'unusable', reason });

export function charsOf([path, entry, rules = '']: Row): number {
  const text = entry.kind === 'link' ? entry.target : entry.kind === 'unusable' ? entry.reason : '';
  return path.length + text.length + rules.length;
}

/** The text of a folder's `.gitignore`. As in Git, one that is missing or is not a plain file has no rules. */
export function readRules(root: Root, folder: string): string {
  let fd: number | undefined;
  try {
    const path = root.resolve(childOf(folder, IGNORE_FILE));
    const stats = lstatSync(path);
    if (!stats.isFile()) return '';
    if (stats.size > IGNORE_FILE_BYTES_MAX) throw new Error('it is larger than 256 KiB');
    fd = openSync(path, READ_FLAGS);
    return textOfRules(readFileSync(fd).subarray(0, IGNORE_FILE_BYTES_MAX));
  } catch (error) {
    if (isErrno(error, 'ENOENT')) return '';
    throw new Error(`its ${IGNORE_FILE} cannot be read: ${failureOf(error).reason}`);
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}

/** Lists a folder, or the parts of it that changed. It opens no file but `.gitignore`. */
export class Scanner {
  readonly rules: IgnoreRules;
  readonly repositories: Repositories;
  readonly #root: Root;
  readonly #settings: ScanSettings;
  readonly #watcher: Watcher | undefined;
  /** The folders that have been listed. */
  readonly #folders = new Map<string, true>();
  #dirty = new Set<string>();
  /** What the scan under way has yet to look at. */
  #stack: string[] = [];
  readonly #nonUtf8 = new Set<string>();

  constructor(root: Root, settings: ScanSettings) {
    this.#root = root;
    this.#settings = settings;
    this.rules = new IgnoreRules(settings.filter);
    this.#watcher = settings.onChange && new Watcher(root, (path) => this.#onEvent(path));
    this.repositories = new Repositories(root, settings.owner, settings.onChange && (() => this.#onEvent(GIT)));
  }

  scan(paths?: string[]): ScanPage {
    const rows: Row[] = [];
    if (this.#root.identity() === null) return { root: null, tops: [], rows, more: false };
    const tops = paths ? this.#begin(paths) : [];
    for (let chars = 0; this.#stack.length > 0 && rows.length < CALL_ITEMS_MAX && chars < CALL_CHARS_MAX; ) {
      const row = this.#visit(this.#stack.pop() as string);
      if (!row) continue;
      rows.push(row);
      chars += charsOf(row);
    }
    const more = this.#stack.length > 0;
    const gitVersion = more || !this.#settings.filter.gitignore ? undefined : this.repositories.version();
    // The root is taken last, since one that went meanwhile makes everything in it look deleted.
    return { tops, rows, more, gitVersion, nowMs: Date.now(), root: this.#root.identity() };
  }

  close(): void {
    this.#watcher?.close();
    this.repositories.close();
  }

  #onEvent(path: string): void {
    // A log that is ignored must not keep a sandbox awake.
    const isRules = nameOf(path) === IGNORE_FILE || nameOf(path) === GIT;
    if (path !== '' && !isRules && this.rules.ignores(path, false) && this.rules.ignores(path, true)) return;
    const isFirst = this.#dirty.size === 0;
    this.#dirty.add(this.#dirty.size < TOPS_MAX ? path : '');
    if (isFirst) this.#settings.onChange?.();
  }

  #begin(paths: string[]): string[] {
    this.#root.forgetChecks();
    this.#nonUtf8.clear();
    const all = new Set([...paths, ...this.#dirty].map((path) => this.#topOf(path)));
    this.#dirty = new Set();
    const outermost = [...all].filter((path) => path === '' || !isWithin(parentOf(path), all));
    const fits = outermost.length <= TOPS_MAX && outermost.join().length <= CALL_CHARS_MAX;
    const tops = new Set(fits ? outermost : ['']);
    takeWithin(this.#folders, tops, (top) => this.#folders.has(top));
    this.rules.forget(tops);
    this.repositories.forget(tops);
    this.#watcher?.remove(tops);
    this.#stack = this.#settings.foldsNames ? this.#withExactSpelling([...tops]) : [...tops];
    return [...tops];
  }

  /** Where a scan has to begin to be right about `path`: in a folder that was listed and is still there. */
  #topOf(path: string): string {
    let top = nameOf(path) === IGNORE_FILE || path.includes('\uFFFD') ? parentOf(path) : path;
    for (; top !== ''; top = parentOf(top)) {
      try {
        if (this.#folders.has(parentOf(top)) && !top.includes('\uFFFD') && this.#root.resolve(top)) break;
      } catch {
        // Its parent is looked at instead.
      }
    }
    return top;
  }

  #withExactSpelling(paths: string[]): string[] {
    const listings = new Map<string, Set<string>>();
    return paths.filter((path) => {
      const folder = parentOf(path);
      try {
        if (path !== '' && !listings.has(folder)) listings.set(folder, new Set(readdirSync(this.#root.join(folder))));
      } catch {
        // The visit meets the same failure, and reports it.
      }
      return path === '' || listings.get(folder)?.has(nameOf(path)) !== false;
    });
  }

  #visit(path: string): Row | undefined {
    if (path === '') return this.#enter(path, FOLDER_BITS);
    try {
      const stats = this.#nonUtf8.has(path) ? undefined : lstatSync(this.#root.join(path));
      const isFolder = stats?.isDirectory() ?? false;
      // A hidden folder is entered for single files, and a repository in it must not add more.
      if (nameOf(path) === GIT && !this.rules.hides(parentOf(path), true)) this.repositories.add(path);
      if (this.rules.ignores(path, isFolder)) return this.#skipIgnored(path, isFolder ? undefined : stats?.mtimeMs);
      if (!stats) return [path, unusable('its name is not UTF-8')];
      if (isFolder) return this.#enter(path, (stats.mode & 0o777) | FOLDER_BITS);
      if (stats.isSymbolicLink()) {
        const target = readlinkSync(this.#root.join(path), 'buffer');
        return [path, isUtf8(target) ? { kind: 'link', target: `${target}` } : unusable('its target is not UTF-8')];
      }
      if (!stats.isFile()) return [path, unusable('it is a socket, a FIFO or a device')];
      if (stats.size > FILE_BYTES_MAX) return [path, unusable('it is larger than 10 GiB')];
      return [path, { kind: 'file', size: stats.size, mode: (stats.mode & 0o777) | FILE_BITS, stamp: stampOf(stats) }];
    } catch (error) {
      // Only ENOENT means that the path is absent. Taking any other failure for absence would delete the other side's
      // copy.
      return isErrno(error, 'ENOENT') ? undefined : [path, unusable(failureOf(error).reason)];
    }
  }

  #skipIgnored(path: string, modifiedMs: number | undefined): Row | undefined {
    const { leftovers } = this.#settings;
    if (!leftovers || !nameOf(path).startsWith(leftovers)) return [path, { kind: 'ignored', modifiedMs }];
    rmSync(this.#root.join(path), { recursive: true, force: true });
    return undefined;
  }

  #enter(folder: string, mode: number): Row {
    this.#watcher?.add(folder);
    const names = new Set(readdirSync(this.#root.join(folder)));
    // Without its rules a folder's secrets could be sent, so a failure to read them skips the folder.
    const rules = this.#settings.filter.gitignore && names.has(IGNORE_FILE) ? readRules(this.#root, folder) : '';
    const paths = [...names].map((name) => childOf(folder, name));
    if (paths.some((path) => path.length > PATH_CHARS_MAX)) throw new Error('a path in it is too long');
    if (paths.some((path) => path.includes('\uFFFD'))) {
      for (const name of readdirSync(this.#root.join(folder), 'buffer')) {
        if (!isUtf8(name)) this.#nonUtf8.add(childOf(folder, `${name}`));
      }
    }
    for (const path of paths) this.#stack.push(path);
    this.#folders.set(folder, true);
    if (!rules) return [folder, { kind: 'folder', mode }];
    this.rules.add(folder, rules);
    return [folder, { kind: 'folder', mode }, rules];
  }
}
