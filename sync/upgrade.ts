// A sync with version 1 of the state let a sandbox write in a local `.git` without sealing it. That state is the only
// record of it, so every such state of the folder is read, once, before any index there is trusted.
import { createReadStream, existsSync, lstatSync } from 'node:fs';
import { mkdir, readdir, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { sealRepository } from './folder/repositories.ts';
import { folderFile } from './hidden-paths.ts';
import { gitFolderOf } from './ignore-rules.ts';
import type { SyncConfig } from './options.ts';
import type { Update } from './state.ts';

async function gitFoldersIn(stateFile: string, local: string): Promise<Set<string>> {
  const folders = new Set<string>();
  const input = createReadStream(stateFile);
  try {
    let isHeader = true;
    for await (const line of createInterface({ input })) {
      const fields: Update & { version?: number; local?: string } = JSON.parse(line);
      if (isHeader && (fields.version !== 1 || fields.local !== local)) break;
      isHeader = false;
      for (const [path] of fields.agreed ?? []) folders.add(gitFolderOf(path) ?? '');
    }
  } catch {
    // The last line may be torn, and the lines before it still count.
  } finally {
    input.destroy();
  }
  folders.delete('');
  return folders;
}

export async function sealOldRepositories(config: SyncConfig): Promise<void> {
  const done = folderFile(config, 'sealed');
  if (existsSync(done)) return;
  const folders: string[] = [];
  for (const name of await readdir(config.stateDir)) {
    if (name.endsWith('.jsonl')) folders.push(...(await gitFoldersIn(join(config.stateDir, name), config.local)));
  }
  if (folders.length === 0) return;
  for (const path of folders.map((folder) => join(config.local, folder))) {
    if (lstatSync(path, { throwIfNoEntry: false })?.isDirectory()) await sealRepository(path, 'nothing');
  }
  await mkdir(dirname(done), { recursive: true, mode: 0o700 });
  await writeFile(done, '');
}
