// Makes `dist/`: `NAME.js` from every `NAME.main.ts`, and the package's two exports. Arguments limit it to those names.
import { existsSync, mkdirSync, readdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { build } from 'esbuild';
import { consoleFiles } from './console.mjs';
import { root, sourceFiles } from './sources.mjs';

const dist = join(root, 'dist');

const only = process.argv.slice(2);
const isWanted = (entry) => only.length === 0 || only.includes(entry.out);
const programs = sourceFiles()
  .filter((file) => file.endsWith('.main.ts'))
  .map((file) => ({ in: file, out: basename(file, '.main.ts') }))
  .filter(isWanted);
const libraries = [
  { in: join(root, 'sdk', 'index.ts'), out: 'sdk' },
  { in: join(root, 'infra', 'index.ts'), out: 'cdk' },
].filter((entry) => isWanted(entry) && existsSync(entry.in));

const forNode = {
  absWorkingDir: root,
  outdir: dist,
  bundle: true,
  write: false,
  platform: 'node',
  target: 'node20',
  format: 'esm',
  logLevel: 'warning',
};
const asProgram = {
  ...forNode,
  mainFields: ['module', 'main'],
  // A string, because esbuild would put an object into every bundle.
  define: { CONSOLE_FILES_JSON: JSON.stringify(JSON.stringify(await consoleFiles())) },
  // These load native code or read their own files at run time.
  external: [
    ...['koffi', 'dynalite', 'fauxqs', 'libsql', '@mongodb-js/zstd', 'esbuild'],
    ...['aws-cdk-lib', 'constructs', 'cdk-nag'],
  ],
  banner: {
    js: "import { createRequire as bundleRequire } from 'node:module'; const require = bundleRequire(import.meta.url);",
  },
};

/** What such a bundle imports late is not even parsed until then, which keeps `--help` quick. */
const inParts = (entry) => ({ entryPoints: [entry], splitting: true, chunkNames: `${entry.out}-parts/[name]-[hash]` });
const isCli = (entry) => entry.out === 'torpor';
/** It is compiled in a guest at the start of every sync, where Node's loader for modules would cost more than it does. */
const asScript = { ...forNode, format: 'cjs', outExtension: { '.js': '.cjs' }, minify: true };
const isScript = (entry) => entry.out === 'sync-peer';

const results = await Promise.all([
  // One file each, since some are copied into a guest or a Lambda function.
  build({ ...asProgram, entryPoints: programs.filter((entry) => !isCli(entry) && !isScript(entry)) }),
  build({ ...asScript, entryPoints: programs.filter(isScript) }),
  ...programs.filter(isCli).map((entry) => build({ ...asProgram, ...inParts(entry) })),
  ...libraries.map((entry) => build({ ...forNode, ...inParts(entry), packages: 'external' })),
]);

// A running stack may start one of these at any moment, so each is replaced in one step, and parts come first.
const files = results.flatMap(({ outputFiles }) => outputFiles).sort((a, b) => b.path.length - a.path.length);
for (const { path, contents } of files) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(`${path}.${process.pid}`, contents, { mode: 0o755 });
  renameSync(`${path}.${process.pid}`, path);
}

if (only.length === 0) {
  const made = new Set(files.map(({ path }) => path));
  const present = readdirSync(dist, { recursive: true }).map((file) => join(dist, file));
  for (const path of present) if (/\.c?js$/.test(path) && !made.has(path)) rmSync(path, { force: true });
}
