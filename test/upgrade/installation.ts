// One user's Torpor: a data folder, a cache and a port, served first by the release and then by this checkout.
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { expect } from 'vitest';
import { runDirOf } from '../../cli/up/data-folder.ts';
import { socketPath } from '../../cli/up/embedded.ts';
import { run } from '../../host-agent/system/run.ts';
import { packageRoot } from '../../shared/programs.ts';
import { scaled } from '../../shared/timeouts.ts';
import { MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import { AT, startOutside } from '../network/outside.ts';
import { eventually, processesOf } from '../support/stack.ts';
import { freePort } from '../support/tools.ts';
import { scanTable } from '../templates/support.ts';
import { openRelease, programsIn } from './release.ts';

const COPY_TIMEOUT_MS = 5 * MINUTE_MS;
const MIGRATION_WAIT = { timeout: scaled(2 * MINUTE_MS), interval: SECOND_MS };

/** Ends the guests and the storage server of a stack that was killed, if no later stack adopted them. */
async function endSurvivors(dataDir, runDir) {
  for (const { pid } of processesOf(dataDir, runDir)) {
    // It may have ended with one of the others.
    await run('kill', ['-KILL', `${pid}`]).catch(() => {});
  }
  const mountPoints = readFileSync('/proc/mounts', 'utf8')
    .split('\n')
    .map((line) => line.split(' ')[1]);
  for (const path of mountPoints) if (path?.startsWith(`${runDir}/`)) await run('umount', ['--lazy', path]);
  rmSync(runDir, { recursive: true, force: true });
}

export async function newInstallation(undo) {
  const release = await openRelease();
  const current = programsIn(packageRoot());
  const [dataDir, home] = ['data', 'home'].map((name) => mkdtempSync(`/var/tmp/torpor-test-${name}-`));
  const runDir = runDirOf(dataDir);
  for (const dir of [dataDir, home]) undo.add(() => process.env.TORPOR_TEST_KEEP || rmSync(dir, { recursive: true }));
  undo.add(() => endSurvivors(dataDir, runDir));
  const outside = await startOutside();
  undo.add(outside.stop);

  // Guests connect from a namespace with no way out. Only webhooks need the loopback address.
  const egress = ['--egress-namespace', outside.path, '--egress-resolver', AT.resolver, '--egress-allow', '127.0.0.1'];
  const hosts = ['--vmm', 'qemu', '--host-memory-mib', '8192'];
  const up = ['up', '--json', '--data-dir', dataDir, '--port', `${await freePort()}`, ...hosts, ...egress];
  let cacheDir = release.cacheDir;

  /** The keys of the table's items that have this text in them. */
  async function itemsWith(text) {
    const { name } = JSON.parse(readFileSync(join(dataDir, 'torpor.json'), 'utf8'));
    const items = await scanTable({ region: 'us-east-1', endpoint: `unix:${socketPath(runDir, 'dynamodb')}` }, name);
    return items.filter((item) => JSON.stringify(item).includes(text)).map(({ pk, sk }) => `${pk} ${sk}`);
  }

  return {
    release,
    current,
    dataDir,
    /** A folder for the user's own files. */
    home,
    /** With these settings a CLI finds the stack by itself, and keeps its sync state in `home`. */
    cliEnv: { TORPOR_DATA_DIR: dataDir, TORPOR_URL: '', TORPOR_API_KEY: '', XDG_STATE_HOME: join(home, 'state') },
    /** Runs `torpor up` of `release` or of `current`, with the same command line. */
    async up(programs) {
      const stack = programs.start(up, { TORPOR_CACHE_DIR: cacheDir, TORPOR_LOG_LEVEL: 'info' });
      undo.add(stack.stop);
      const { url, apiKey } = await stack.ready();
      return { url, apiKey, stop: stack.stop };
    },
    /** An upgrade finds the release's cache. It gets a copy, so that the original holds only what the release wrote. */
    async copyCache() {
      cacheDir = join(home, 'cache');
      await run('cp', ['--archive', release.cacheDir, cacheDir], { timeoutMs: COPY_TIMEOUT_MS });
    },
    /** Kills `torpor up`, and waits until its parts have followed it. The guests run on. */
    async kill(stack) {
      await stack.stop('SIGKILL');
      const isPart = ({ command }) => /\/(embedded-service|host-agent)\.js/.test(command);
      await eventually(() => !processesOf(dataDir, runDir).some(isPart), 'the parts of the killed stack to end');
    },
    itemsWith,
    /** Waits for a migration in the background. A failure names the items that are left. */
    async expectNoItemWith(text) {
      await expect.poll(() => itemsWith(text), MIGRATION_WAIT).toEqual([]);
    },
  };
}
