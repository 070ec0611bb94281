// Creates and resumes, each timed to the end of the first command.
import { join } from 'node:path';
import { isSharedLineage } from '../../shared/snapshots/keys.ts';
import { lineageOf, type SnapshotRef } from '../../shared/snapshots/ref.ts';
import { MIB } from '../../shared/units.ts';
import { FILES_DIR, loaded } from '../rig/loads.ts';
import { PlainCopy, savedRef } from '../rig/plain-copy.ts';
import { PROJECT_COMMANDS } from '../rig/project.ts';
import { AWAY, dropPageCache, HOME, type Rig } from '../rig/rig.ts';
import { type Command, Sandbox } from '../rig/sandbox.ts';
import { type Figures, interleave, pooled, type Sample, type Trials } from '../samples.ts';
import { timeBare, timeCopy, timeCycle, timeStart } from './timed-starts.ts';

/** The files of the base snapshot that new sandboxes start from. */
export async function plainBase(rig: Rig, folder: string): Promise<PlainCopy> {
  const { shared } = await rig.item((await loaded(rig, 'empty')).id);
  const base = shared.find((ref) => isSharedLineage(ref) && lineageOf(ref).startsWith('base-'));
  const copy = new PlainCopy(rig, join(rig.diskDir, folder));
  await copy.layBase(base as SnapshotRef);
  return copy;
}

export async function create(rig: Rig, runs: number): Promise<Figures> {
  const base = await plainBase(rig, 'create');
  const trials = {
    async create(): Promise<Sample> {
      const { sandbox, sample } = await timeStart(rig, HOME, () => Sandbox.create(rig.api, { host_id: HOME }));
      await sandbox.destroy();
      return sample;
    },
    create_floor: () => timeBare(base),
  };
  for (const warmUp of Object.values(trials)) await warmUp();
  const figures = await interleave(runs, trials);
  await base.remove();
  return figures;
}

export async function resume(rig: Rig, runs: number): Promise<Figures> {
  const [large, small] = await Promise.all([loaded(rig, '2gib'), loaded(rig, '200mib')]);
  const [atHome, away, smallAway] = [await large.copy(), await large.copy(), await small.copy()];
  // So that the floor's guest, too, has lately run the command.
  await timeCycle(rig, atHome, HOME);
  const plain = await PlainCopy.of(rig, atHome, join(rig.memoryDir, 'resume'));
  const figures = await interleave(runs, {
    cross_host: () => timeCycle(rig, away, AWAY),
    cross_host_200mib: () => timeCycle(rig, smallAway, AWAY),
    first_cross_host: () => timeCopy(rig, large, AWAY),
    same_host: () => timeCycle(rig, atHome, HOME),
    resume_floor: () => timeBare(plain),
  });
  await plain.remove();
  for (const sandbox of [atHome, away, smallAway]) await sandbox.destroy();
  return figures;
}

export async function eager(rig: Rig, runs: number): Promise<Figures> {
  const ref = await savedRef(rig, await loaded(rig, '2gib'));
  const plain = new PlainCopy(rig, join(rig.memoryDir, 'eager'));
  const trial = async (): Promise<Sample> => {
    await plain.layBase(ref);
    await dropPageCache();
    const startedAt = performance.now();
    const bytes = await plain.download(ref);
    const download_ms = performance.now() - startedAt;
    const { ms = 0 } = await timeBare(plain);
    return { ms: download_ms + ms, download_ms, fetched_mib: bytes / MIB, mb_per_s: bytes / 1000 / download_ms };
  };
  const figures = await interleave(runs, { eager: trial });
  await plain.remove();
  return figures;
}

/** A first resume with a command that the sandbox has never run, on another host and on the same one. */
function onBothHosts(rig: Rig, source: Sandbox, name: string, command: Command): Trials {
  return {
    [`${name}_cross_host`]: () => timeCopy(rig, source, AWAY, command),
    [`${name}_same_host`]: () => timeCopy(rig, source, HOME, command),
  };
}

export async function unrecorded(rig: Rig, runs: number): Promise<Figures> {
  const large = await loaded(rig, '2gib');
  // The first file written, which the guest's page cache has long dropped.
  const read = { cmd: 'dd', args: [`if=${FILES_DIR}/1`, 'of=/dev/null', 'bs=1M'] };
  return interleave(runs, {
    ...onBothHosts(rig, large, 'unrecorded_import', { cmd: 'python3', args: ['-c', 'import json'] }),
    ...onBothHosts(rig, large, 'unrecorded_read', read),
  });
}

/** Each run takes the next command, for both hosts. Figures are given for each command, and for all runs together. */
export async function project(rig: Rig, runs: number): Promise<Figures> {
  const source = await loaded(rig, 'project');
  const commands = Object.entries(PROJECT_COMMANDS);
  const figures: Figures = {};
  for (const [index, [name, command]] of commands.slice(0, runs).entries()) {
    const turns = Math.ceil((runs - index) / commands.length);
    Object.assign(figures, await interleave(turns, onBothHosts(rig, source, `project_${name}`, command)));
  }
  const all = (where: string): Figures[string] =>
    pooled(Object.entries(figures).flatMap(([trial, summaries]) => (trial.endsWith(where) ? [summaries] : [])));
  return { project_cross_host: all('cross_host'), project_same_host: all('same_host'), ...figures };
}
