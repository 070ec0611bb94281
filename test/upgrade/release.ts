// The release that users upgrade from. It is built from this repository's history with its own lock file, once for
// the machine, and shares no code with the checkout.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync, symlinkSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { createInterface } from 'node:readline';
import { pathToFileURL } from 'node:url';
import { say } from '../../cli/terminal.ts';
import { cacheFolder } from '../../host-agent/system/machine-cache.ts';
import { run } from '../../host-agent/system/run.ts';
import { messageOf } from '../../shared/errors.ts';
import { packageRoot } from '../../shared/programs.ts';
import { MINUTE_MS } from '../../shared/units.ts';

const COMMIT = '124c752c764049c14f8c606b9cf132cd60bc0414';
const BUILD_TIMEOUT_MS = 15 * MINUTE_MS;
const COMMAND_TIMEOUT_MS = 5 * MINUTE_MS;

async function exportCommit(archive) {
  // Tests run as root, and the checkout may belong to someone else.
  const git = (...args) => run('git', ['-c', `safe.directory=${packageRoot()}`, ...args], { cwd: packageRoot() });
  await git('cat-file', '-e', `${COMMIT}^{commit}`).catch((cause) => {
    throw new Error(
      `The upgrade test builds commit ${COMMIT}, and cannot find it in this checkout's history. ` +
        `In a shallow clone, run \`git fetch --unshallow\` first. (${messageOf(cause)})`,
    );
  });
  await git('archive', '--output', archive, COMMIT);
}

/** `folder` appears by one rename, so one that exists is whole. */
async function build(folder) {
  mkdirSync(dirname(folder), { recursive: true });
  const scratch = mkdtempSync(`${folder}-building-`);
  try {
    const [archive, built] = [join(scratch, 'source.tar'), join(scratch, 'built')];
    await exportCommit(archive);
    say(`Building the release ${COMMIT} in ${folder}...`);
    const cwd = join(built, 'package');
    mkdirSync(cwd, { recursive: true });
    await run('tar', ['-xf', archive], { cwd });
    // Under sudo, the PATH may lack the npm that belongs to this Node.
    const env = { ...process.env, PATH: `${dirname(process.execPath)}:${process.env.PATH}` };
    await run(process.execPath, ['scripts/prepare.mjs'], { cwd, env, timeoutMs: BUILD_TIMEOUT_MS });

    // The release makes its own seeds and base snapshots. Debian's image takes minutes to build and is filed under its
    // recipe, so that and Firecracker are shared with the machine.
    mkdirSync(join(built, 'cache'));
    for (const name of ['image', 'firecracker']) {
      mkdirSync(join(cacheFolder(), name), { recursive: true });
      symlinkSync(join(cacheFolder(), name), join(built, 'cache', name));
    }
    renameSync(built, folder);
  } finally {
    rmSync(scratch, { recursive: true, force: true });
  }
}

/** The programs of the built package in `root`, run as a user runs them. */
export function programsIn(root) {
  const node = (args, env) =>
    run(process.execPath, ['--', ...args], {
      cwd: root,
      env: { ...process.env, ...env },
      timeoutMs: COMMAND_TIMEOUT_MS,
    });
  return {
    root,
    /** The output of a `torpor` command that has to succeed. */
    torpor: (args, env = {}) => node(['dist/torpor.js', ...args], env),
    /** The output of an example, which imports the SDK of its own package. */
    example: (name, args = [], env = {}) => node([`examples/${name}.mjs`, ...args], env),
    /** Starts a `torpor` command that serves until it is stopped. `ready` gives the line that `--json` prints. */
    start(args, env = {}) {
      const child = spawn(process.execPath, [join(root, 'dist', 'torpor.js'), ...args], {
        env: { ...process.env, ...env },
        stdio: ['ignore', 'pipe', 'pipe'],
      });
      let stderr = '';
      child.stderr.setEncoding('utf8').on('data', (text) => {
        stderr += text;
      });
      const exited = once(child, 'exit');
      const failure = () => new Error(`torpor ${args[0]} ended: ${stderr}`);
      const firstLine = Promise.race([once(createInterface(child.stdout), 'line'), exited]);
      return {
        async ready() {
          const [line] = await firstLine;
          if (typeof line !== 'string') throw failure();
          return JSON.parse(line);
        },
        /** What it has logged so far. Throws if it has ended. */
        log() {
          if (child.exitCode !== null) throw failure();
          return stderr;
        },
        /** Gives the exit code. */
        async stop(signal = 'SIGTERM') {
          child.kill(signal);
          return (await exited)[0];
        },
      };
    },
  };
}

export async function openRelease() {
  const folder = join(cacheFolder(), 'releases', COMMIT);
  if (!existsSync(folder)) await build(folder);
  const root = join(folder, 'package');
  const { Torpor } = await import(pathToFileURL(join(root, 'dist', 'sdk.js')).href);
  return { ...programsIn(root), Torpor, cacheDir: join(folder, 'cache') };
}
