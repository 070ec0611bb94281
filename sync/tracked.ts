import { addParents } from './paths.ts';
import { type Replicas, SIDES } from './side.ts';
import { type SyncMode, type SyncProblem, type SyncSide, writes } from './types.ts';

/**
 * Makes both sides list the files that Git tracks although a `.gitignore` hides them. The sandbox's list only brings
 * files here. A hidden local file is sent only if it is trusted, which means that the user made Git track it.
 */
export class TrackedFiles {
  readonly #sides: Replicas;
  readonly #mode: SyncMode;
  /** Each path that the local Git tracks, and whether it is trusted. */
  #local = new Map<string, boolean>();
  #remote: string[] = [];
  readonly #trustedFolders = new Set<string>();
  readonly #failures: Partial<Record<SyncSide, SyncProblem>> = {};
  /** What each list, and the choice made from them, was last worked out from. */
  readonly #sources: Partial<Record<SyncSide | 'choice', string>> = {};

  constructor(sides: Replicas, mode: SyncMode) {
    this.#sides = sides;
    this.#mode = mode;
  }

  get problems(): SyncProblem[] {
    return SIDES.flatMap((side) => this.#failures[side] ?? []);
  }

  /** `undefined` if the local Git does not track the path. */
  isTrusted(path: string): boolean | undefined {
    return this.#local.get(path);
  }

  /** Whether a trusted file that some rule hides lies below the folder. */
  leadsToTrusted(folder: string): boolean {
    return this.#trustedFolders.has(folder);
  }

  /** Says whether anything has changed since the last call, in which case the sides may have stale paths. */
  async refresh(): Promise<boolean> {
    const { local, remote } = this.#sides;
    // Git is not run for a project without rules.
    const needsLocal = local.gitVersion !== undefined && local.rules.chars + remote.rules.chars > 0;
    const needsRemote = remote.gitVersion !== undefined && remote.rules.chars > 0 && writes(this.#mode, 'local');
    const sources = {
      local: needsLocal ? `${local.gitVersion}` : '',
      remote: needsRemote ? `${remote.gitVersion} ${remote.rules.version}` : '',
    };
    const choice = [sources.local, sources.remote, local.rules.version, remote.rules.version].join();
    if (choice === this.#sources.choice) return false;
    if (sources.local !== this.#sources.local) {
      const listing = needsLocal ? await local.replica.tracked() : undefined;
      this.#local = listing?.paths ?? new Map();
      this.#noteFailure('local', listing?.failure);
    }
    if (sources.remote !== this.#sources.remote) {
      const listing = needsRemote ? await remote.replica.hiddenTracked() : undefined;
      this.#remote = listing?.paths ?? [];
      this.#noteFailure('remote', listing?.failure);
    }
    const hidden = [...this.#local.keys()].filter((path) => local.rules.hides(path) || remote.rules.hides(path));
    const included = new Set([...hidden, ...this.#remote]);
    for (const side of [local, remote]) await side.include(included);
    this.#trustedFolders.clear();
    for (const path of hidden) if (this.#local.get(path)) addParents(this.#trustedFolders, path);
    Object.assign(this.#sources, sources, { choice });
    return true;
  }

  #noteFailure(side: SyncSide, failure: { path: string; reason: string } | undefined): void {
    this.#failures[side] = failure && { side, path: failure.path, reason: failure.reason };
  }
}
