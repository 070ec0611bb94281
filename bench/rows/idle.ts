// What `torpor up` costs while nobody uses it: the CPU time of all its processes over a minute, from /proc.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { Torpor } from '../../sdk/index.ts';
import { sleep } from '../../shared/async.ts';
import { programPath } from '../../shared/programs.ts';
import { Undo } from '../../shared/undo.ts';
import { MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import { stopChild } from '../../test/support/tools.ts';
import { processTree } from '../rig/processes.ts';
import { type Figures, type Sample, summarise } from '../samples.ts';

/** The workers finish with the sandbox, and the host replaces its jail. */
const SETTLE_MS = 30 * SECOND_MS;

/** Such as `workers` or `dynamodb`. What is none of Torpor's programs is a waiting jail. */
function partOf(pid: number): string {
  const command = readFileSync(`/proc/${pid}/cmdline`, 'latin1');
  const [, program = 'jails', argument] = /([\w-]+)\.js\0(\w*)/.exec(command) ?? [];
  return (program === 'embedded-service' ? (argument as string) : program).replace('-', '_');
}

async function measureMinute(root: number): Promise<Sample> {
  const before = new Map(processTree(root).map(({ pid, cpuMs }) => [pid, cpuMs]));
  await sleep(MINUTE_MS);
  const parts: Sample = {};
  for (const { pid, cpuMs } of processTree(root)) {
    const name = `${partOf(pid)}_ms_per_minute`;
    parts[name] = (parts[name] ?? 0) + cpuMs - (before.get(pid) ?? 0);
  }
  return { ms: Object.values(parts).reduce((sum, ms) => sum + ms), ...parts };
}

/** The stack has one paused sandbox, so it has done all that a first start does. Each run is one more minute. */
export async function idle(runs: number, outer: Undo): Promise<Figures> {
  const undo = new Undo();
  outer.add(() => undo.run());
  const dataDir = mkdtempSync('/var/tmp/torpor-idle-');
  undo.add(() => rmSync(dataDir, { recursive: true, force: true }));
  // No setting may point the stack at a real deployment.
  const kept = Object.entries(process.env).filter(([name]) => !/^TORPOR_(?!VMM$|CACHE_DIR$)/.test(name));
  const child = spawn(process.execPath, [programPath('torpor'), 'up', '--json', '--port', '0', '--data-dir', dataDir], {
    env: { ...Object.fromEntries(kept), TORPOR_EGRESS_NAMESPACE: 'none' },
    stdio: ['ignore', 'pipe', 'inherit'],
    detached: true,
  });
  undo.add(() => stopChild(child));
  const [line] = await Promise.race([once(createInterface(child.stdout), 'line'), once(child, 'exit')]);
  if (typeof line !== 'string') throw new Error('Torpor did not start.');
  const { url, apiKey } = JSON.parse(line);
  await (await new Torpor({ url, apiKey }).sandboxes.create()).pause();
  await sleep(SETTLE_MS);

  const samples: Sample[] = [];
  while (samples.length < runs) samples.push(await measureMinute(child.pid as number));
  await undo.run();
  return { idle: summarise(samples) };
}
