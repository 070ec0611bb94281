// Whether the processes and files of a one-machine stack stay the same size over 100,000 calls. The API runs as its own
// process on the three embedded services, and the data that is alive stays the same throughout. No VM is needed.
import assert from 'node:assert';
import { randomBytes } from 'node:crypto';
import { mkdtempSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { provision } from '../../cli/serve/provision.ts';
import { say } from '../../cli/terminal.ts';
import { type ServiceKind, socketPath, startEmbedded } from '../../cli/up/embedded.ts';
import { Program } from '../../cli/up/program.ts';
import { createAccount, createKey } from '../../functions/control/store/accounts.ts';
import { Transport } from '../../sdk/transport.ts';
import { mapLimit, sleep } from '../../shared/async.ts';
import { Bucket } from '../../shared/aws/bucket.ts';
import type { ServiceAddress } from '../../shared/aws/clients.ts';
import { Queues } from '../../shared/aws/queues.ts';
import { Table } from '../../shared/aws/table.ts';
import { ENDPOINT_SETTINGS } from '../../shared/config.ts';
import { setLogLevel } from '../../shared/log.ts';
import { ensureKeyFile } from '../../shared/secrets/key-file.ts';
import { withIndexKeys } from '../../shared/store/sandbox-edit.ts';
import { newTicketKeys } from '../../shared/tickets.ts';
import { Undo } from '../../shared/undo.ts';
import { KIB, MIB, SECOND_MS } from '../../shared/units.ts';
import { pausedSandbox } from '../rig/paused-sandbox.ts';
import { type Figures, type Sample, type Summary, summarise } from '../samples.ts';

const CALLS = 100_000;
const CALLS_PER_ROUND = 10;
const READINGS = 20;
/** The readings, from the first, that are left out while heaps and caches reach their size. */
const WARM_UP_READINGS = 4;
const LANES = 4;
const SANDBOXES = 20;
const OBJECT_BYTES = 64 * KIB;
const ITEM_BYTES = 2 * KIB;
/** Long enough for the queue and the bucket to have looked for pages to give back. */
const SETTLE_MS = 1.5 * SECOND_MS;
const NAME = 'soak';

interface Parts {
  dir: string;
  pids: Record<ServiceKind | 'api', number>;
  addresses: Record<ServiceKind, ServiceAddress>;
  url: string;
}

async function startParts(undo: Undo): Promise<Parts> {
  const dir = mkdtempSync('/var/tmp/torpor-soak-');
  undo.add(() => rmSync(dir, { recursive: true, force: true }));
  const pids = {} as Parts['pids'];
  const addresses = {} as Parts['addresses'];
  const env: NodeJS.ProcessEnv = {};
  for (const kind of ['dynamodb', 'sqs', 's3'] as const) {
    const program = await startEmbedded(kind, { dataDir: dir, runDir: dir, logDir: dir });
    undo.add(() => program.stop());
    pids[kind] = program.pid;
    addresses[kind] = { region: 'us-east-1', endpoint: `unix:${socketPath(dir, kind)}` };
    env[ENDPOINT_SETTINGS[kind]] = addresses[kind].endpoint;
  }
  const keyFile = join(dir, 'secrets.key');
  ensureKeyFile(keyFile);
  Object.assign(env, await provision(addresses, { table: NAME, bucket: NAME, queuePrefix: NAME }), {
    AWS_REGION: 'us-east-1',
    TORPOR_TABLE: NAME,
    TORPOR_BUCKET: NAME,
    TORPOR_QUEUE_PREFIX: NAME,
    TORPOR_SECRETS_KEY_FILE: keyFile,
    TORPOR_TICKET_PRIVATE_KEY: newTicketKeys().privateKey,
    TORPOR_LISTEN: '127.0.0.1',
    TORPOR_PORT: '0',
  });
  const edge = await Program.start({ name: 'edge', label: 'edge', env, logFile: join(dir, 'edge.log') });
  undo.add(() => edge.stop());
  return { dir, pids: { ...pids, api: edge.pid }, addresses, url: String(edge.ready.url) };
}

/** Gives a function that makes `CALLS_PER_ROUND` calls and checks their answers. It leaves nothing new behind. */
async function newLane({ addresses, url }: Parts, index: number): Promise<() => Promise<void>> {
  const table = new Table(addresses.dynamodb, NAME);
  const bucket = new Bucket(addresses.s3, NAME);
  const queues = new Queues(addresses.sqs);
  const queueUrl = await queues.ensure(`lane-${index}`);
  const account = await createAccount(table, `lane-${index}`);
  const { secret } = await createKey(table, { account_id: account.id, name: NAME, operator: false });
  const api = new Transport({ url, apiKey: secret });
  const sandboxes = Array.from({ length: SANDBOXES }, (_, number) => pausedSandbox(account.id, number));
  for (const item of sandboxes) await table.advance(withIndexKeys(item));

  let round = 0;
  return async () => {
    const { id } = sandboxes[++round % SANDBOXES] as { id: string };
    const page = await api.call<{ data: unknown[] }>('GET', '/v1/sandboxes?limit=10');
    assert.equal(page.data.length, 10);
    assert.equal((await api.call<{ id: string }>('GET', `/v1/sandboxes/${id}`)).id, id);

    const item = { pk: `SOAK#${index}`, sk: `${round}`, text: randomBytes(ITEM_BYTES / 2).toString('hex') };
    await table.put(item);
    await table.delete(item);

    await queues.send(queueUrl, { v: 1, sandbox_id: id, status: 'paused' });
    const received: string[] = [];
    // Two calls: it deletes what it has received.
    await queues.receive(queueUrl, (event) => received.push(event.sandbox_id), new AbortController().signal);
    assert.deepEqual(received, [id]);

    const [key, body] = [`${index}/${round}`, randomBytes(OBJECT_BYTES)];
    await bucket.put(key, body);
    assert((await bucket.get(key))?.equals(body));
    await bucket.delete([key]);
  };
}

function diskMib(folder: string): number {
  const sizes = readdirSync(folder).map((name) => statSync(join(folder, name), { throwIfNoEntry: false })?.size ?? 0);
  return sizes.reduce((sum, size) => sum + size, 0) / MIB;
}

/** A part that had died and been started again would have another id, and make this throw. */
function readingOf(dir: string, part: string, pid: number): Sample {
  const residentKib = Number(/VmRSS:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1]);
  const reading = { memory_mib: (residentKib * KIB) / MIB, descriptors: readdirSync(`/proc/${pid}/fd`).length };
  return part === 'api' ? reading : { ...reading, disk_mib: diskMib(join(dir, part)) };
}

/**
 * For each part, its readings in the early and the late half of the run, and the growth from one median to the other. A
 * single reading can be 30 MiB higher just before a garbage collection.
 */
function figuresOf(readings: Map<string, Sample[]>): Figures {
  const figures: Figures = {};
  for (const [part, all] of readings) {
    const middle = (WARM_UP_READINGS + READINGS) / 2;
    const [early, late] = [summarise(all.slice(WARM_UP_READINGS, middle)), summarise(all.slice(middle))];
    const growth = Object.entries(early).map(([name, { median }]) => [name, (late[name] as Summary).median - median]);
    figures[`soak_${part}_early`] = early;
    figures[`soak_${part}_late`] = late;
    figures[`soak_${part}_growth`] = summarise([Object.fromEntries(growth)]);
  }
  return figures;
}

export async function soak(undo: Undo): Promise<Figures> {
  setLogLevel('warn');
  const own = new Undo();
  undo.add(() => own.run());
  const parts = await startParts(own);
  const lanes = await mapLimit([...Array(LANES).keys()], 1, (index) => newLane(parts, index));
  const readings = new Map(Object.keys(parts.pids).map((part): [string, Sample[]] => [part, []]));
  for (let reading = 1; reading <= READINGS; reading++) {
    await mapLimit(lanes, LANES, async (round) => {
      for (let count = 0; count < CALLS / READINGS / LANES; count += CALLS_PER_ROUND) await round();
    });
    await sleep(SETTLE_MS);
    const shown = Object.entries(parts.pids).map(([part, pid]) => {
      const sample = readingOf(parts.dir, part, pid);
      readings.get(part)?.push(sample);
      return `${part} ${Object.values(sample).map(Math.round).join('/')}`;
    });
    say(`soak ${(reading * CALLS) / READINGS} calls (memory MiB/descriptors/disk MiB): ${shown.join(', ')}`);
  }
  await own.run();
  return figuresOf(readings);
}
