import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';

/** The folder that holds Torpor's `package.json`, whether this code runs from source or from a bundle. */
export function packageRoot(): string {
  let folder = dirname(fileURLToPath(import.meta.url));
  while (!existsSync(join(folder, 'package.json')) && folder !== '/') folder = dirname(folder);
  return folder;
}

/** The bundle that the build makes from `NAME.main.ts`. */
export function programPath(name: string): string {
  return join(packageRoot(), 'dist', `${name}.js`);
}

/** The same for a program that the build makes a CommonJS script. */
export function scriptPath(name: string): string {
  return programPath(name).replace(/\.js$/, '.cjs');
}
