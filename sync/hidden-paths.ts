// The local paths that a sandbox's `.gitignore` has left out while no local one did. Without this record, the sandbox
// could drop its rule and be sent them. It belongs to the local folder, so it also holds for a fork, and after a reset.
// Several syncs may add to the file at once, so it is only ever appended to.
import { createHash } from 'node:crypto';
import { mkdir, readFile, stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { ignoreErrno } from '../shared/errors.ts';
import { flushPath } from './folder/flush.ts';
import { realPath, type SyncConfig } from './options.ts';
import { writeLines } from './state.ts';

const Line = z.object({ added: z.array(z.string()), removed: z.array(z.string()) });

/** A file about one local folder, whatever it is synced with. */
export function folderFile({ stateDir, local }: SyncConfig, ending: string): string {
  const name = createHash('sha256').update(realPath(local)).digest('hex').slice(0, 32);
  return join(stateDir, 'local-folders-v1', `${name}.${ending}`);
}

export class HiddenPaths {
  readonly #file: string;
  readonly #readOnly: boolean;
  readonly #paths = new Set<string>();
  #loadedBytes = 0;
  #isTorn = false;

  constructor(config: SyncConfig) {
    this.#file = folderFile(config, 'hidden.jsonl');
    this.#readOnly = config.dryRun;
  }

  has(path: string): boolean {
    return this.#paths.has(path);
  }

  async load(): Promise<void> {
    const stats = await stat(this.#file).catch(ignoreErrno('ENOENT'));
    if (!stats || stats.size === this.#loadedBytes) return;
    const bytes = await readFile(this.#file);
    const lines = `${bytes}`.split('\n');
    this.#loadedBytes = bytes.length;
    this.#isTorn = lines.pop() !== '';
    this.#paths.clear();
    for (const line of lines) {
      try {
        this.#apply(Line.parse(JSON.parse(line)));
      } catch {
        // A crash tore this line before its sync went on. The next sync to see those paths adds them again.
      }
    }
  }

  async update(hidden: string[], isSettled: (path: string) => boolean): Promise<void> {
    const line = {
      added: hidden.filter((path) => !this.#paths.has(path) && !isSettled(path)),
      removed: [...this.#paths].filter(isSettled),
    };
    if (this.#readOnly || line.added.length + line.removed.length === 0) return;
    const folder = dirname(this.#file);
    await mkdir(folder, { recursive: true, mode: 0o700 });
    // After a torn line the first copy only ends that line.
    await writeLines(this.#file, 'a', this.#isTorn ? [line, line] : [line]);
    for (const each of [folder, dirname(folder)]) await flushPath(`${each}/`);
    this.#apply(line);
  }

  #apply({ added, removed }: z.infer<typeof Line>): void {
    for (const path of added) this.#paths.add(path);
    for (const path of removed) this.#paths.delete(path);
  }
}
