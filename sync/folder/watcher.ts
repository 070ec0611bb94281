import { type FSWatcher, watch } from 'node:fs';
import { isErrno } from '../../shared/errors.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { childOf, takeWithin } from '../paths.ts';
import type { Root } from './root.ts';

/** Linux drops events past 16,384 unread ones, and Node does not pass that on. A burst this large may be the sign. */
const BURST_EVENTS_MAX = 4096;
/** For folders that cannot be watched, as when the system is out of watches. */
const POLL_EVERY_MS = 5 * SECOND_MS;
/** On macOS one event stream covers a whole tree, and each new watch restarts it, which loses events. */
const IS_RECURSIVE = process.platform === 'darwin';

/** Reports paths that may have changed. Everything below such a path may have changed too. */
export class Watcher {
  readonly #root: Root;
  readonly #onPath: (path: string) => void;
  /** `undefined` for a folder that is polled. */
  readonly #watches = new Map<string, FSWatcher | undefined>();
  #burst = 0;
  #poll: NodeJS.Timeout | undefined;

  constructor(root: Root, onPath: (path: string) => void) {
    this.#root = root;
    this.#onPath = onPath;
  }

  /** Called before the folder is listed, so that no change falls between the two. */
  add(folder: string): void {
    if (IS_RECURSIVE && folder !== '') return;
    try {
      const watcher = watch(this.#root.join(folder), { recursive: IS_RECURSIVE }, (_kind, name) => {
        if (this.#burst++ === 0) setImmediate(() => this.#endBurst());
        // A name that is not UTF-8 arrives garbled.
        this.#onPath(name && !name.includes('\uFFFD') ? childOf(folder, name) : folder);
      });
      this.#watches.set(
        folder,
        watcher.on('error', () => this.#onPath(folder)),
      );
    } catch (error) {
      // The listing fails too, and the parent's watch tells when that changes.
      if (isErrno(error, 'ENOENT', 'ENOTDIR', 'EACCES')) return;
      this.#watches.set(folder, undefined);
      this.#poll ??= setTimeout(() => this.#pollNow(), POLL_EVERY_MS);
    }
  }

  remove(tops: Set<string>): void {
    for (const watcher of takeWithin(this.#watches, tops, (top) => this.#watches.has(top)).values()) watcher?.close();
  }

  close(): void {
    clearTimeout(this.#poll);
    this.remove(new Set(['']));
  }

  #endBurst(): void {
    if (this.#burst >= BURST_EVENTS_MAX) this.#onPath('');
    this.#burst = 0;
  }

  #pollNow(): void {
    this.#poll = undefined;
    for (const [folder, watcher] of this.#watches) if (!watcher) this.#onPath(folder);
  }
}
