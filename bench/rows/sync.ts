// File sync against `tar` through the same tunnel.
import assert from 'node:assert';
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { EventEmitter, once } from 'node:events';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { type Sandbox as Client, type SyncEvent, type SyncOptions, Torpor } from '../../sdk/index.ts';
import { TOOLS_DIR } from '../../shared/protocols/guest/layout.ts';
import { KIB } from '../../shared/units.ts';
import { HOME, type Rig } from '../rig/rig.ts';
import { Sandbox, script } from '../rig/sandbox.ts';
import { type Figures, interleave, type Sample, settle, timeMs } from '../samples.ts';

const FILES = 10_000;
const FILES_A_FOLDER = 50;
const FILE_BYTES = KIB;
const [TAR_PORT, EDIT_PORT] = [7000, 7001];
const REMOTE = '/root/synced';
const EDITED = 'part-0/folder-0/file-0.txt';
/** Neither side is timed while the last one's files are being written out. */
const QUIET = 'while pgrep -x torpor-sync >/dev/null; do sleep 0.1; done; sync';

const text = (): string => randomBytes(FILE_BYTES / 2).toString('hex');

function layTree(root: string, files: number): string {
  for (let index = 0; index < files; index++) {
    const folder = Math.floor(index / FILES_A_FOLDER);
    const path = join(root, `part-${Math.floor(folder / 20)}`, `folder-${folder}`, `file-${index}.txt`);
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, text());
  }
  return root;
}

/** Runs `shell` in the guest for one connection to `port`. */
async function listen(sandbox: Sandbox, port: number, shell: string): Promise<void> {
  await sandbox.spawn({
    cmd: `${TOOLS_DIR}/bin/busybox`,
    args: ['nc', '-l', '-p', `${port}`, '-e', '/bin/bash', '-c', shell],
  });
  await sandbox.exec(script(`until ss -ltn | grep -q ':${port} '; do sleep 0.05; done`));
}

/** Each is timed until the other side's file has been replaced, and the sync has heard so. */
async function edits(sandbox: Sandbox, client: Client, options: SyncOptions, runs: number): Promise<Figures> {
  const [events, stop] = [new EventEmitter(), new AbortController()];
  const onEvent = (event: SyncEvent): unknown => events.emit(event.type === 'change' ? event.side : event.type);
  const running = client.sync({ ...options, signal: stop.signal, onEvent });
  const next = (name: string): Promise<unknown> => Promise.race([once(events, name), running]);
  await next('synced');
  // A shell that is already there, so that starting a command is not part of the figure.
  await listen(sandbox, EDIT_PORT, `while read -r line; do printf %s "$line" >${REMOTE}/${EDITED}; done`);
  const editor = await client.network.connect(EDIT_PORT);
  const local = join(options.local, EDITED);
  const trial = (arrivesAt: string, edit: (contents: string) => unknown) => async (): Promise<Sample> => {
    const contents = text();
    await settle();
    const ms = await timeMs(() => Promise.all([next(arrivesAt), edit(contents)]));
    assert.equal(await sandbox.exec({ cmd: 'cat', args: [`${REMOTE}/${EDITED}`] }), contents);
    assert.equal(readFileSync(local, 'utf8'), contents);
    return { ms };
  };
  const figures = await interleave(runs, {
    sync_edit_local: trial('remote', (contents) => writeFileSync(local, contents)),
    sync_edit_remote: trial('local', (contents) => editor.write(`${contents}\n`)),
  });
  // Left half open, it would be reset when the sandbox is destroyed.
  editor.destroy();
  stop.abort();
  await running;
  return figures;
}

export async function sync(rig: Rig, runs: number): Promise<Figures> {
  const sandbox = await Sandbox.create(rig.api, { host_id: HOME });
  const client = await new Torpor({ url: rig.api.url, apiKey: rig.apiKey }).sandboxes.get(sandbox.id);
  const [full, tenth] = [
    layTree(join(rig.diskDir, 'sync'), FILES),
    layTree(join(rig.diskDir, 'sync-tenth'), FILES / 10),
  ];
  const common = { remote: REMOTE, stateDir: join(rig.diskDir, 'sync-state') };
  const clear = (): Promise<string> => sandbox.exec(script(`rm -rf ${REMOTE}; mkdir ${REMOTE}; ${QUIET}`));
  const expectFiles = async (count: number): Promise<void> =>
    assert.equal(Number(await sandbox.exec(script(`find ${REMOTE} -type f | wc -l`))), count);

  const timeSync = async (local: string, reset: boolean): Promise<Sample> => {
    const startedAt = performance.now();
    let start_ms = 0;
    const onEvent = ({ type }: SyncEvent): void => {
      if (type === 'connected') start_ms = performance.now() - startedAt;
    };
    const { contentBytes } = await client.sync({ ...common, local, once: true, reset, onEvent });
    return { ms: performance.now() - startedAt, start_ms, content_bytes: contentBytes.local + contentBytes.remote };
  };
  const first = (local: string, files: number) => async (): Promise<Sample> => {
    await clear();
    const sample = await timeSync(local, true);
    await expectFiles(files);
    return sample;
  };
  const tar = (local: string, files: number) => async (): Promise<Sample> => {
    await clear();
    await listen(sandbox, TAR_PORT, `/bin/tar -x -C ${REMOTE}; echo`);
    const ms = await timeMs(async () => {
      const tunnel = await client.network.connect(TAR_PORT);
      spawn('tar', ['-c', '-C', local, '.'], { stdio: ['ignore', 'pipe', 'inherit'] }).stdout.pipe(tunnel);
      await once(tunnel, 'data');
      tunnel.destroy();
    });
    await expectFiles(files);
    return { ms };
  };

  // The emulator has to translate both programs first.
  for (const warmUp of [tar, first]) await warmUp(tenth, FILES / 10)();
  const figures = await interleave(runs, {
    sync_tar: tar(full, FILES),
    sync_first_tenth: first(tenth, FILES / 10),
    sync_first: first(full, FILES),
    sync_rescan: () => sandbox.exec(script(QUIET)).then(() => timeSync(full, false)),
  });
  Object.assign(figures, await edits(sandbox, client, { ...common, local: full }, runs));
  await sandbox.destroy();
  return figures;
}
