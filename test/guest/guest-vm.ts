import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createGuest } from '../../host-agent/guest/client.ts';
import { buildImageFiles } from '../../host-agent/image/build.ts';
import { run } from '../../host-agent/system/run.ts';
import { openVmm } from '../../host-agent/vmm/open.ts';
import { poll } from '../../shared/async.ts';
import { newProcessId } from '../../shared/process-ids.ts';
import { Undo } from '../../shared/undo.ts';

export const LONG_MS = 120_000;

/** Boots the image in the smallest shape, where the agent has the least room. */
export function bootGuest() {
  return Undo.onFailure(async (undo) => {
    const image = await buildImageFiles();
    const dir = await mkdtemp(join(tmpdir(), 'torpor-guest-'));
    undo.add(() => rm(dir, { recursive: true, force: true }));
    const diskPath = join(dir, 'disk');
    await run('cp', [image.rootPath, diskPath]);
    await run('chmod', ['666', diskPath]);
    const vmm = await openVmm({ hostKey: `guest${process.pid}`, stateDir: join(dir, 's'), runDir: join(dir, 'r') });
    undo.add(() => vmm.close());
    const vm = await vmm.boot({ id: 'guest', vcpu: 1, memMib: 256, diskPath, ...image });
    undo.add(() => vm.destroy());
    const connect = () => createGuest((port) => vm.connect(port));
    const guest = connect();
    await guest.waitUntilUp(LONG_MS);
    await guest.wake({ identity: { sandboxId: 'sb_first', hostname: 'first', machineId: '1'.repeat(32) } });

    /** Reads a process's output to its end. */
    const collect = async (id, first?) => {
      const chunks = [];
      for (let batch = first ?? (await guest.read(id, 0, LONG_MS)); ; ) {
        chunks.push(...batch.chunks);
        if (batch.exit) {
          const bytes = (name) => Buffer.concat(chunks.filter((c) => c.stream === name).map((c) => c.data));
          const text = (name) => bytes(name).toString();
          return { id, bytes, stdout: text('stdout'), stderr: text('stderr'), pty: text('pty'), ...batch.exit };
        }
        batch = await guest.read(id, chunks.at(-1)?.seq ?? 0, LONG_MS);
      }
    };
    const exec = async (request) => {
      const id = newProcessId(request.pty ? 'pty' : 'process');
      return collect(id, await guest.exec(id, request, LONG_MS));
    };
    const bash = (script, options = {}) => ({ cmd: 'bash', args: ['-c', script], ...options });
    /** Runs a script that must succeed, and gives its stdout. */
    const sh = async (script, options = {}) => {
      const { exitCode, signal, stdout, stderr } = await exec(bash(script, options));
      if (exitCode !== 0) throw new Error(`${script} ended with ${signal ?? exitCode}: ${stderr}`);
      return stdout.trimEnd();
    };
    const put = (path, ...parts) => guest.writeFile(path, pieces(parts));
    const get = async (path) => Buffer.concat(await (await guest.readFile(path)).body.toArray());
    return { vm, guest, dir, diskPath, connect, collect, exec, bash, sh, put, get, close: () => undo.run() };
  });
}

export async function* pieces(parts) {
  for (const part of parts) yield Buffer.from(part);
}

export async function until(check) {
  if (!(await poll(async () => (await check()) || undefined, { timeoutMs: LONG_MS, intervalMs: 50 }))) {
    throw new Error(`Never came true: ${check}`);
  }
}
