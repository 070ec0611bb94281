import { mkdtempSync, rmSync } from 'node:fs';
import { buildImageFiles } from '../host-agent/image/build.ts';
import { Torpor } from '../sdk/index.ts';
import { sleep } from '../shared/async.ts';
import { stopSignal } from '../shared/child.ts';
import { SECOND_MS } from '../shared/units.ts';
import { type JsonFlag, print, show } from './client/output.ts';
import { setUpMachine } from './setup/setup.ts';
import { DataFolder } from './up/data-folder.ts';
import { type Stack, startStack } from './up/stack.ts';

const PAUSED_MS = 3 * SECOND_MS;

/** Counts ten times a second and tells whoever connects. The count is never written anywhere. */
const COUNTER = `
import os, socket
server = socket.create_server(("127.0.0.1", 7000))
server.settimeout(0.1)
count = 0
while True:
    try:
        with server.accept()[0] as client: client.sendall(b"%d %d" % (os.getpid(), count))
    except TimeoutError:
        count += 1
`;
const ASK_COUNTER = 'for _ in {1..300}; do cat 2>/dev/null </dev/tcp/127.0.0.1/7000 && exit; sleep 0.1; done; exit 1';

type Step = <T>(title: string, work: () => Promise<T>, result: (value: T) => string) => Promise<T>;

function stepper({ json }: JsonFlag): Step {
  return async (title, work, describe) => {
    if (!json) print('', title);
    const startedAt = performance.now();
    const value = await work();
    const [seconds, result] = [(performance.now() - startedAt) / SECOND_MS, describe(value)];
    show({ json }, { step: title, seconds, result }, `  ${seconds.toFixed(2).padStart(6)} s  ${result}`);
    return value;
  };
}

async function runSteps({ url, apiKey, hosts }: Stack, flags: JsonFlag): Promise<void> {
  const step = stepper(flags);
  const [first, second] = hosts.map(({ id }) => id);
  const sandbox = await step(
    `Create a sandbox on ${first} (the first of a shape on a machine boots a kernel; later ones restore)`,
    () => new Torpor({ url, apiKey }).sandboxes.create({ name: 'demo', host_id: first }),
    ({ id, status }) => `${id} is ${status}`,
  );
  const shell = async (script: string): Promise<string> => (await sandbox.exec(script, { check: true })).stdout.trim();
  const counter = async (): Promise<number[]> => (await shell(ASK_COUNTER)).split(' ').map(Number);
  const showCounter = ([pid, count]: number[]): string => `process ${pid} has counted to ${count}`;

  await step(
    "Install Debian's hello package",
    async () => {
      const { samplePackagePath } = await buildImageFiles();
      await sandbox.files.upload(samplePackagePath, '/tmp/hello.deb');
      return shell('dpkg -i /tmp/hello.deb >/dev/null && hello');
    },
    (output) => `hello says: ${output}`,
  );
  const [pid, count = 0] = await step(
    'Start a counter that lives only in memory, and let it count',
    async () => {
      await sandbox.processes.start(['python3', '-c', COUNTER]);
      await counter();
      await sleep(SECOND_MS);
      return counter();
    },
    showCounter,
  );
  await step(
    'Pause it',
    () => sandbox.pause(),
    () => 'its memory and disk are in the bucket, and its VM is gone',
  );
  await step(
    'Leave it alone',
    () => sleep(PAUSED_MS),
    () => 'nothing ran',
  );
  await step(
    `Resume it on ${second}, which has never seen it`,
    () => sandbox.resume({ host_id: second }),
    () => `${sandbox.status} on ${sandbox.info.host_id}`,
  );
  const [pidAfter, countAfter = 0] = await step('Ask the counter', counter, showCounter);
  await step(
    'Look for the package',
    () => shell('hello && dpkg-query --show hello'),
    (output) => output.replace(/\s+/g, ' '),
  );
  if (pidAfter !== pid || countAfter < count) throw new Error('The counter is not the one from before the pause.');
  await sandbox.destroy();
  if (!flags.json) print('', 'The same process carried on, on another host, with the package still installed.');
}

export async function demo(flags: JsonFlag): Promise<void> {
  await setUpMachine();
  const stopped = stopSignal();
  // /tmp may be in memory, and a stack holds a copy of the image.
  const folder = mkdtempSync('/var/tmp/torpor-demo-');
  try {
    const stack = await stepper(flags)(
      'Start Torpor with two hosts',
      () =>
        startStack(new DataFolder(folder), {
          listen: '127.0.0.1',
          port: 0,
          hosts: 2,
          hostMemoryMib: 1024,
          endpoints: {},
          egressNamespace: 'none',
        }),
      ({ url, vmm }) => `${url}, on ${vmm}`,
    );
    await Promise.race([runSteps(stack, flags), stopped]).finally(stack.stop);
  } finally {
    rmSync(folder, { recursive: true, force: true });
  }
}
