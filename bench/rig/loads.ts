import { say } from '../../cli/terminal.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { SandboxView } from '../../shared/wire/sandboxes.ts';
import { timeMs } from '../samples.ts';
import { loadProject } from './project.ts';
import { HOME, type Rig } from './rig.ts';
import { FIRST_COMMAND, Sandbox, script } from './sandbox.ts';

export const FILE_MIB = 8;
export const FILES_DIR = '/root/files';
export const SMALL_FILES_MIB = 200;

const HOLD_MEMORY = `
import os, sys, time
held = [os.urandom(1 << 20) for _ in range(int(sys.argv[1]))]
open('/run/held', 'w').close()
time.sleep(1e9)`;

/** A shell command that fills a file with random bytes. */
export function writeNoise(path: string, mib: number): string {
  return `dd if=/dev/urandom of=${path} bs=1M count=${mib} status=none`;
}

function random(filesMib: number, processMib: number) {
  return async (_rig: Rig, sandbox: Sandbox): Promise<void> => {
    if (processMib > 0) {
      await sandbox.spawn({ cmd: 'python3', args: ['-c', HOLD_MEMORY, `${processMib}`] });
      await sandbox.waitForFile('/run/held');
    }
    const write = writeNoise(`${FILES_DIR}/$n`, FILE_MIB);
    await sandbox.exec(script(`mkdir ${FILES_DIR}; for n in {1..${filesMib / FILE_MIB}}; do ${write}; done; sync`));
  };
}

const LOADS = {
  empty: async (): Promise<void> => {},
  '200mib': random(SMALL_FILES_MIB, 256),
  '2gib': random(2048, 256),
  '512mib': random(512, 0),
  project: loadProject,
};
type Load = keyof typeof LOADS;

async function kept(rig: Rig, load: string): Promise<Sandbox | undefined> {
  const query = new URLSearchParams({ status: 'paused', labels: JSON.stringify({ load }), limit: '500' });
  const { data } = await rig.api.call<{ data: SandboxView[] }>('GET', `/v1/sandboxes?${query}`);
  const view = data.find(({ name }) => name === `load-${load}`);
  return view && new Sandbox(rig.api, view);
}

/**
 * A sandbox that was created, loaded and paused, and has never been resumed. Rows work on forks of it. One that an
 * earlier run kept is used again.
 */
export async function loaded(rig: Rig, load: Load): Promise<Sandbox> {
  const found = await kept(rig, load);
  if (found) {
    say(`Using the ${load} sandbox that was paused at ${found.view.paused_at}.`);
    return found;
  }
  say(`Preparing the ${load} sandbox...`);
  const sandbox = await Sandbox.create(rig.api, { name: `load-${load}`, labels: { load }, host_id: HOME });
  const ms = await timeMs(async () => {
    await sandbox.exec(FIRST_COMMAND);
    await LOADS[load](rig, sandbox);
    await sandbox.pause();
  }).catch(async (error: unknown) => {
    // Otherwise the end of this run would pause it, and the next would take it for loaded.
    await sandbox.destroy();
    throw error;
  });
  say(`The ${load} sandbox took ${Math.round(ms / SECOND_MS)} s, and stores ${sandbox.view.stored_bytes} bytes.`);
  return sandbox;
}

export async function forgetLoads(rig: Rig): Promise<void> {
  for (const load of Object.keys(LOADS)) await (await kept(rig, load))?.destroy();
}
