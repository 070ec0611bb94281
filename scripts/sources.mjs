import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const root = fileURLToPath(new URL('..', import.meta.url));

const FOLDERS = [
  'bench',
  'cli',
  'console',
  'functions',
  'gateway',
  'host-agent',
  'sync',
  'storage-server',
  'guest-agent',
  'infra',
  'scripts',
  'sdk',
  'shared',
  'test',
];

/** Every file that has a say in what the build makes. */
export function sourceFiles() {
  return FOLDERS.map((folder) => join(root, folder))
    .filter((folder) => existsSync(folder))
    .flatMap((folder) => readdirSync(folder, { recursive: true }).map((file) => join(folder, file)))
    .filter((file) => /\.(tsx?|mjs|css|html|svg)$/.test(file) && !file.endsWith('.test.ts'));
}
