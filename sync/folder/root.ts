import { lstatSync, type Stats, statSync } from 'node:fs';
import { getSystemErrorMap } from 'node:util';
import { isErrno, messageOf } from '../../shared/errors.ts';
import { parentOf } from '../paths.ts';
import type { Failure } from '../protocol.ts';

/** File times move in steps of up to 10 ms, or of 2 s where they are whole seconds. */
const FINE_TICK_MS = 20;
const COARSE_TICK_MS = 2000;

/** A path is not as it was when it was scanned. */
export class Changed extends Error {}

export function failureOf(error: unknown): Failure {
  if (error instanceof Changed || isErrno(error, 'ENOENT', 'ENOTDIR', 'ENOTEMPTY', 'ELOOP')) {
    return { reason: 'it kept changing', changed: true };
  }
  return { reason: getSystemErrorMap().get((error as NodeJS.ErrnoException).errno ?? 0)?.[1] ?? messageOf(error) };
}

export function stampOf({ ino, size, mtimeMs, ctimeMs }: Stats): string {
  return `${ino}:${size}:${mtimeMs}:${ctimeMs}`;
}

/**
 * Two writes in one tick of the file clock can leave the same stamp. So a stamp stands for a file's contents only if
 * they were read, or could first be written by others, after its tick. Gives the wait for that, if there is one.
 */
export function tickAfter(stamp: string): Promise<void> | undefined {
  const changedAt = Number(stamp.slice(stamp.lastIndexOf(':') + 1));
  const tickMs = changedAt % 1000 === 0 ? COARSE_TICK_MS : FINE_TICK_MS;
  const ageMs = Date.now() - changedAt;
  return Math.abs(ageMs) < tickMs ? new Promise((resolve) => setTimeout(resolve, tickMs - ageMs)) : undefined;
}

/** Resolves relative paths below a root folder, and never follows a symlink below that root. */
export class Root {
  readonly path: string;
  readonly #checked = new Set<string>();

  constructor(path: string) {
    this.path = path;
  }

  identity(): string | null {
    try {
      const stats = statSync(this.path);
      return stats.isDirectory() ? `${stats.ino}:${stats.birthtimeMs}` : null;
    } catch (error) {
      if (isErrno(error, 'ENOENT', 'ENOTDIR')) return null;
      throw error;
    }
  }

  /** For a path whose parent is known to be a real folder. */
  join(path: string): string {
    return `${this.path}/${path}`;
  }

  /** Throws unless every name before the last is a real folder. */
  resolve(path: string): string {
    const unchecked: string[] = [];
    for (let at = parentOf(path); at !== '' && !this.#checked.has(at); at = parentOf(at)) unchecked.push(at);
    for (const folder of unchecked.reverse()) {
      if (!lstatSync(this.join(folder)).isDirectory()) throw new Changed();
      this.#checked.add(folder);
    }
    return this.join(path);
  }

  /** Call this at the start of each request, and whenever a folder has been moved or removed. */
  forgetChecks(): void {
    this.#checked.clear();
  }
}
