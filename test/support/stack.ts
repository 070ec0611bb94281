import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { runDirOf } from '../../cli/up/data-folder.ts';
import { socketPath } from '../../cli/up/embedded.ts';
import { Transport } from '../../sdk/transport.ts';
import { mapLimit, poll } from '../../shared/async.ts';
import { WakeQueue, wakeQueueName } from '../../shared/aws/wake-queue.ts';
import { programPath } from '../../shared/programs.ts';
import { Waker } from '../../shared/store/waker.ts';
import { newTicketKeys } from '../../shared/tickets.ts';
import { scaled } from '../../shared/timeouts.ts';
import { STOCKED_BUCKET, stockBucket } from './stocked-bucket.ts';

export const SHAPE = 's-1vcpu-256mb';
/** No background checkpoints, so that a test decides alone what is durable. */
const PLAIN = { shape: SHAPE, checkpoint_interval_seconds: 0 };

/** Waits for `check` to give something truthy. The limit only catches a hang. */
export async function eventually(check, what = String(check)) {
  const value = await poll(async () => (await check()) || undefined, { timeoutMs: scaled(120_000), intervalMs: 50 });
  if (value === undefined) throw new Error(`Gave up waiting for: ${what}`);
  return value;
}

/** The frames of an NDJSON answer. */
export async function* frames(response) {
  let partial = '';
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    const lines = (partial + text).split('\n');
    partial = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

export async function collect(items) {
  const all = [];
  for await (const item of items) all.push(item);
  return all;
}

/** One sandbox, through the public API. Lifecycle calls return only when the outcome is there. */
export function handle(api, id) {
  const path = `/v1/sandboxes/${id}`;
  const view = () => api.call('GET', path);
  const reach = (status) =>
    eventually(async () => {
      const now = await view();
      if (now.status !== status && ['error', 'failed'].includes(now.status)) throw new Error(now.reason);
      return now.status === status && now;
    }, `${id} to be ${status}`);
  const order = (verb, status) => async (body) => {
    const answer = await api.call('POST', `${path}/${verb}`, body);
    return answer.status === status ? answer : reach(status);
  };
  const exec = (script, fields) => api.call('POST', `${path}/exec`, { cmd: 'bash', args: ['-c', script], ...fields });
  const file = (name) => `/files?path=${encodeURIComponent(name)}`;
  return {
    id,
    path,
    view,
    reach,
    exec,
    call: (method, suffix, body) => api.call(method, `${path}${suffix}`, body),
    send: (method, suffix, body, signal) => api.send(method, `${path}${suffix}`, body, { signal }),
    pause: order('pause', 'paused'),
    resume: order('resume', 'running'),
    reboot: order('reboot', 'running'),
    destroy: () => api.call('DELETE', path).then(() => reach('destroyed')),
    /** The trimmed output of a script that has to succeed. */
    async sh(script, fields) {
      const { result } = await exec(script, fields);
      if (result.exit_code !== 0) throw new Error(`${script} gave ${JSON.stringify(result)}`);
      return result.stdout.trim();
    },
    write: (name, bytes) => api.call('PUT', `${path}${file(name)}`, Buffer.from(bytes)),
    async read(name) {
      const response = await api.send('GET', `${path}${file(name)}`);
      if (!response.ok) throw new Error(await response.text());
      return Buffer.from(await response.arrayBuffer());
    },
  };
}

/** Every process that descends from one started with this marker in its environment, or that names the stack. */
export function processesOf(...marks) {
  return readdirSync('/proc')
    .filter((name) => /^\d+$/.test(name) && Number(name) !== process.pid)
    .flatMap((pid) => {
      try {
        const [command, environment] = ['cmdline', 'environ'].map((file) =>
          readFileSync(`/proc/${pid}/${file}`, 'utf8'),
        );
        const isOurs = marks.some((mark) => command.includes(mark) || environment.includes(mark));
        return isOurs ? [{ pid: Number(pid), command: command.replaceAll('\0', ' ') }] : [];
      } catch {
        return [];
      }
    });
}

/** A new data folder whose bucket has the image already. */
export async function stockedDataDir() {
  const dataDir = mkdtempSync('/var/tmp/torpor-test-');
  const stack = { version: 1, name: STOCKED_BUCKET, ticket_keys: newTicketKeys() };
  writeFileSync(join(dataDir, 'torpor.json'), JSON.stringify(stack), { mode: 0o600 });
  await stockBucket(join(dataDir, 'services', 's3'));
  return dataDir;
}

/** A real `torpor up` in a process of its own. `stop` keeps its data folder for another start; `remove` does not. */
export async function startStack({
  hosts = 1,
  vmm = 'qemu',
  dataDir,
  flags = [],
  env = {},
  program = programPath('torpor'),
} = {}) {
  dataDir ??= vmm === 'qemu' ? await stockedDataDir() : mkdtempSync('/var/tmp/torpor-test-');
  const args = ['up', '--json', '--port', '0', '--data-dir', dataDir, '--hosts', `${hosts}`, '--vmm', vmm];
  const memory = flags.includes('--host-memory-mib') ? [] : ['--host-memory-mib', '8192'];
  const child = spawn(process.execPath, [program, ...args, ...memory, ...flags], {
    // Guests under test have no way off the machine, unless a test gives them a namespace of its own.
    env: {
      ...process.env,
      TORPOR_EGRESS_NAMESPACE: 'none',
      TORPOR_LOG_LEVEL: 'info',
      ...env,
      TORPOR_TEST_STACK: dataDir,
    },
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  let stderr = '';
  child.stderr.on('data', (text) => {
    stderr += text;
  });
  const exited = once(child, 'close');
  const [line] = await Promise.race([once(createInterface(child.stdout), 'line'), exited]);
  if (typeof line !== 'string') throw new Error(`torpor up ended: ${stderr}`);

  const ready = JSON.parse(line);
  const api = new Transport(ready);
  const runDir = runDirOf(dataDir);
  const { name } = JSON.parse(readFileSync(join(dataDir, 'torpor.json'), 'utf8'));
  const address = (kind) => ({ region: 'us-east-1', endpoint: `unix:${socketPath(runDir, kind)}` });
  // Tests write to the table too, and wake the workers as any part does. The release has no queue for that.
  const isOwn = program === programPath('torpor') && !flags.includes('--sqs-endpoint');
  const waker = isOwn ? new Waker(new WakeQueue(address('sqs'), wakeQueueName(name))) : undefined;
  const stop = async (signal = 'SIGTERM') => {
    await waker?.stop();
    child.kill(signal);
    return (await exited)[0];
  };
  return {
    ...ready,
    api,
    dataDir,
    runDir,
    /** Of the table and the bucket. */
    name,
    address,
    stop,
    processes: () => processesOf(dataDir, runDir),
    pidOf: (...parts) =>
      processesOf(dataDir, runDir).find(({ command }) => parts.every((part) => command.includes(part)))?.pid,
    async create(fields = {}, as = api) {
      const sandbox = handle(as, (await as.call('POST', '/v1/sandboxes', { ...PLAIN, ...fields })).id);
      await sandbox.reach('running');
      return sandbox;
    },
    async destroyAll() {
      const { data } = await api.call('GET', '/v1/sandboxes?limit=500');
      const living = data.filter(({ status }) => status !== 'destroyed' && status !== 'failed');
      await mapLimit(living, 8, ({ id }) => handle(api, id).destroy());
    },
    async remove() {
      await stop();
      if (!process.env.TORPOR_TEST_KEEP) rmSync(dataDir, { recursive: true, force: true });
    },
  };
}
