// What Git tracks in a folder. Tracked files are carried even if they are ignored, so an index that a sandbox could
// write would let it ask for any file. Before a sandbox first writes in a local `.git`, the paths tracked until then are
// saved in it, under a name that no sync carries. From then on only those are trusted, by every sync of that folder.
import { existsSync, type FSWatcher, readFileSync, realpathSync, statSync, watch } from 'node:fs';
import { rename, writeFile } from 'node:fs/promises';
import { dirname, join, relative, resolve } from 'node:path';
import { isErrno } from '../../shared/errors.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { GIT, gitFolderOf } from '../ignore-rules.ts';
import { childOf, isPath, parentOf, takeWithin } from '../paths.ts';
import { PATH_CHARS_MAX, TEMP_PREFIX, TREE_CHARS_MAX, type User } from '../protocol.ts';
import { childProcesses, flushPath, pathOutside } from './flush.ts';
import { failureOf, Root, stampOf } from './root.ts';

/** A list of paths from the top of the work tree, each ended by a NUL, as `git ls-files -z` prints them. */
const TRUSTED_FILE = `${TEMP_PREFIX}trusted-v1`;
const GIT_WAIT_MS = MINUTE_MS;
const SUBMODULE_MODE = '160000';
/** A repository's own settings can name programs for Git to run. These turn off each that a listing could reach. */
const GIT_FLAGS = ['--no-pager', '-c', 'core.fsmonitor=', '-c', 'core.hooksPath=/dev/null'];
const GIT_ENV = { GIT_CONFIG_NOSYSTEM: '1', GIT_OPTIONAL_LOCKS: '0', GIT_NO_LAZY_FETCH: '1', GIT_ALLOW_PROTOCOL: '' };

export interface Listing {
  /** Each tracked path, and whether the user alone can have made Git track it. */
  paths: Map<string, boolean>;
  failure?: { path: string; reason: string; isGitMissing: boolean };
}

/** The real folder that holds the index. In a submodule or a linked work tree, `.git` is a file that names it. */
function gitDirOf(workTree: string): string | undefined {
  const path = join(workTree, GIT);
  try {
    const stats = statSync(path);
    if (stats.isDirectory()) return realpathSync(path);
    if (!stats.isFile() || stats.size > PATH_CHARS_MAX) return undefined;
    const named = /^gitdir: (.+?)\s*$/s.exec(readFileSync(path, 'utf8'))?.[1];
    return named && realpathSync(resolve(workTree, named));
  } catch {
    // Git cannot use such a repository either.
    return undefined;
  }
}

function* foldersFrom(path: string): Generator<string> {
  for (let at = path; ; at = dirname(at)) {
    yield at;
    if (at === dirname(at)) return;
  }
}

function stampOrNothing(path: string): string {
  try {
    return stampOf(statSync(path));
  } catch {
    return '';
  }
}

/** The lines of `git ls-files --stage` for what lies in `cwd`. */
function readIndex(gitDir: string, workTree: string, cwd: string, user: User | undefined): Promise<string[]> {
  const args = [...GIT_FLAGS, `--git-dir=${gitDir}`, `--work-tree=${workTree}`, 'ls-files', '-z', '--stage'];
  const env = { ...GIT_ENV, PATH: pathOutside(workTree) };
  const options = { ...user, cwd, env, timeout: GIT_WAIT_MS, maxBuffer: 2 * TREE_CHARS_MAX };
  return new Promise((done, fail) => {
    childProcesses().execFile('git', args, options, (error, stdout, stderr) => {
      if (!error) done(stdout.split('\0'));
      else fail(stderr ? new Error(stderr.trim().split('\n').at(-1)) : error);
    });
  });
}

export class Repositories {
  readonly #root: Root;
  readonly #user: User | undefined;
  readonly #onChange: (() => void) | undefined;
  /** Each `.git` that a scan has found. */
  readonly #found = new Map<string, true>();
  /** The work trees of the submodules in the last listing. */
  #submodules: string[] = [];
  readonly #watches = new Map<string, FSWatcher>();
  #stamps = '';
  #version = 0;

  constructor(root: Root, user?: User, onChange?: () => void) {
    this.#root = root;
    this.#user = user;
    this.#onChange = onChange;
  }

  add(path: string): void {
    this.#found.set(path, true);
  }

  forget(tops: Set<string>): void {
    takeWithin(this.#found, tops, () => true);
  }

  /** A number that changes with the indexes, or nothing if there is no repository. It also starts watching them. */
  version(): number | undefined {
    const workTrees = [...this.#workTrees().values(), ...this.#submodules];
    const gitDirs = new Set(workTrees.flatMap((workTree) => gitDirOf(workTree) ?? []));
    this.#watch(gitDirs);
    const stamps = [...gitDirs].map((dir) => [
      dir,
      ...['index', TRUSTED_FILE].map((name) => stampOrNothing(join(dir, name))),
    ]);
    if (`${stamps}` !== this.#stamps) this.#version++;
    this.#stamps = `${stamps}`;
    return gitDirs.size > 0 ? this.#version : undefined;
  }

  async list(): Promise<Listing> {
    const listing: Listing = { paths: new Map() };
    const workTrees = this.#workTrees();
    this.#submodules = [];
    // The loop also visits the submodules that it adds.
    for (const [folder, workTree] of workTrees) {
      const gitDir = gitDirOf(workTree);
      if (!gitDir || !existsSync(join(gitDir, 'index'))) continue;
      try {
        const cwd = realpathSync(this.#root.join(folder));
        const isTrusted = this.#trustIn(gitDir, cwd);
        for (const line of await readIndex(gitDir, workTree, cwd, this.#user)) {
          const name = line.slice(line.indexOf('\t') + 1);
          if (!isPath(name)) continue;
          const path = childOf(folder, name);
          if (!line.startsWith(SUBMODULE_MODE)) listing.paths.set(path, listing.paths.get(path) || isTrusted(name));
          else if (!workTrees.has(path) && isTrusted(childOf(name, GIT)) && this.#hasGit(path)) {
            // This entry stands for the submodule in a saved list.
            listing.paths.set(childOf(path, GIT), true);
            workTrees.set(path, join(cwd, name));
            this.#submodules.push(join(cwd, name));
          }
        }
      } catch (error) {
        const isGitMissing = isErrno(error, 'ENOENT');
        const reason = `its tracked files cannot be listed: ${isGitMissing ? 'Git is not installed' : failureOf(error).reason}`;
        listing.failure ??= { path: childOf(folder, GIT), reason, isGitMissing };
      }
    }
    return listing;
  }

  close(): void {
    this.#watch(new Set());
  }

  /** By folder below the root. The root itself may lie inside a larger work tree. */
  #workTrees(): Map<string, string> {
    const workTrees = new Map<string, string>();
    if (!existsSync(this.#root.path)) return workTrees;
    const root = realpathSync(this.#root.path);
    const outer = [...foldersFrom(root)].find((folder) => existsSync(join(folder, GIT)));
    // As in Git, a repository that another user has put in a shared parent folder does not count.
    if (outer && statSync(outer).uid === statSync(root).uid) workTrees.set('', outer);
    for (const path of this.#found.keys()) workTrees.set(parentOf(path), join(root, parentOf(path)));
    return workTrees;
  }

  #hasGit(folder: string): boolean {
    try {
      return existsSync(this.#root.resolve(childOf(folder, GIT)));
    } catch {
      // The folder is missing, or a link is in its place.
      return false;
    }
  }

  /** Gives the test for a path that the index names, as seen from `cwd`. */
  #trustIn(gitDir: string, cwd: string): (path: string) => boolean {
    // Any sync lets a sandbox write to a Git folder that is among the synced files under another name.
    const inside = relative(realpathSync(this.#root.path), gitDir);
    if (inside === '' || (isPath(inside) && gitFolderOf(inside) === undefined)) return () => false;
    const sealed = [...foldersFrom(gitDir)].find((folder) => existsSync(join(folder, TRUSTED_FILE)));
    if (!sealed) return () => true;
    const trusted = new Set(readFileSync(join(sealed, TRUSTED_FILE), 'utf8').split('\0'));
    const folder = relative(dirname(sealed), cwd);
    return (path) => trusted.has(childOf(folder, path));
  }

  #watch(gitDirs: Set<string>): void {
    const onChange = this.#onChange;
    for (const [dir, watcher] of this.#watches) if (!gitDirs.has(dir) && this.#watches.delete(dir)) watcher.close();
    for (const dir of gitDirs) {
      if (!onChange || this.#watches.has(dir)) continue;
      try {
        const watcher = watch(dir, (_kind, name) => (name === 'index' || name === TRUSTED_FILE) && onChange());
        this.#watches.set(dir, watcher.on('error', onChange));
      } catch {
        // Without a watch, a changed index is noticed by the next scan.
      }
    }
  }
}

/**
 * Saves the list of files that a `.git` folder is trusted for, unless it has one: the files that it tracks now, or
 * none.
 */
export async function sealRepository(gitFolder: string, trust: 'present' | 'nothing'): Promise<void> {
  const path = join(gitFolder, TRUSTED_FILE);
  if (existsSync(path)) return;
  const listing = trust === 'present' ? await new Repositories(new Root(dirname(gitFolder))).list() : undefined;
  const trusted = [...(listing?.paths ?? [])].flatMap(([name, isTrusted]) => (isTrusted ? [`${name}\0`] : []));
  const draft = `${path}.${process.pid}.${Math.random()}`;
  await writeFile(draft, trusted.join(''), { flag: 'wx' });
  await flushPath(draft);
  await rename(draft, path);
  await flushPath(gitFolder);
}
