// The programs of `torpor up`, each behind proxies of its own, and each of them able to be killed and kept down.
import { mkdirSync, mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { provision } from '../../../cli/serve/provision.ts';
import { runDirOf } from '../../../cli/up/data-folder.ts';
import { type ServiceKind, socketPath, startEmbedded } from '../../../cli/up/embedded.ts';
import { createAccount, createKey, OPERATOR_ACCOUNT_ID } from '../../../functions/control/store/accounts.ts';
import { Queues } from '../../../shared/aws/queues.ts';
import { Table } from '../../../shared/aws/table.ts';
import { WakeQueue, wakeQueueName } from '../../../shared/aws/wake-queue.ts';
import { ENDPOINT_SETTINGS } from '../../../shared/config.ts';
import { ensureKeyFile } from '../../../shared/secrets/key-file.ts';
import { Waker } from '../../../shared/store/waker.ts';
import { newTicketKeys, signingKey } from '../../../shared/tickets.ts';
import { Undo } from '../../../shared/undo.ts';
import { STOCKED_BUCKET, stockBucket } from '../stocked-bucket.ts';
import { HostMachine } from './host.ts';
import { indexLag } from './index-lag.ts';
import { Part } from './part.ts';
import { type FaultProxy, startProxy } from './proxy.ts';

export const SERVICES: ServiceKind[] = ['dynamodb', 'sqs', 's3'];
const HOST_IDS = ['host-1', 'host-2'];
const HOST_MEMORY_MIB = 8192;
const NAME = STOCKED_BUCKET;
const REGION = 'us-east-1';

export type Cluster = Awaited<ReturnType<typeof startCluster>>;

/** Needs root. `env` goes to every program of Torpor's. */
export function startCluster(env: NodeJS.ProcessEnv = {}) {
  return Undo.onFailure(async (undo) => {
    const dataDir = mkdtempSync('/var/tmp/torpor-faults-');
    const [runDir, logDir] = [runDirOf(dataDir), join(dataDir, 'logs')];
    for (const folder of [runDir, logDir]) mkdirSync(folder, { recursive: true });
    // The logs say why a start failed.
    let keepsData = true;
    undo.add(() => {
      for (const folder of keepsData ? [runDir] : [runDir, dataDir]) rmSync(folder, { recursive: true, force: true });
    });
    /** Programs that ended without being told to. */
    const crashes: string[] = [];
    const onTrouble = (sentence: string): void => void crashes.push(sentence);
    const owned = (part: Part): Part => {
      undo.add(() => part.kill());
      return part;
    };

    const folders = { dataDir: join(dataDir, 'services'), runDir, logDir };
    await stockBucket(join(folders.dataDir, 's3'));
    const services = Object.fromEntries(
      SERVICES.map((kind) => [kind, owned(new Part(() => startEmbedded(kind, folders, { onTrouble })))]),
    );
    const address = (kind: ServiceKind) => ({ region: REGION, endpoint: `unix:${socketPath(runDir, kind)}` });
    await Promise.all(Object.values(services).map((service) => service.start()));
    const addresses = Object.fromEntries(SERVICES.map((kind) => [kind, address(kind)]));
    const queueSettings = await provision(addresses, { table: NAME, bucket: NAME, queuePrefix: NAME });
    // Tests write to the table too, and wake the workers as any part does.
    const waker = new Waker(new WakeQueue(address('sqs'), wakeQueueName(NAME)));
    undo.add(() => waker.stop());
    const keyFile = join(dataDir, 'secrets.key');
    ensureKeyFile(keyFile);
    const table = new Table(address('dynamodb'), NAME);
    await createAccount(table, 'operator', OPERATOR_ACCOUNT_ID);
    const { secret } = await createKey(table, { account_id: OPERATOR_ACCOUNT_ID, name: 'faults', operator: true });

    const lag = await indexLag(address('dynamodb'), NAME);
    const proxies: FaultProxy[] = [];
    const settings = (addressOf: typeof address): NodeJS.ProcessEnv => ({
      AWS_REGION: REGION,
      AWS_EC2_METADATA_DISABLED: 'true',
      TORPOR_TABLE: NAME,
      TORPOR_BUCKET: NAME,
      TORPOR_QUEUE_PREFIX: NAME,
      TORPOR_SECRETS_KEY_FILE: keyFile,
      TORPOR_DATA_DIR: undefined,
      ...queueSettings,
      ...Object.fromEntries(SERVICES.map((kind) => [ENDPOINT_SETTINGS[kind], addressOf(kind).endpoint])),
    });
    const part = async (name: string, client: string, own: NodeJS.ProcessEnv): Promise<Part> => {
      const its = await Promise.all(SERVICES.map((kind) => startProxy(kind, address(kind), { client })));
      undo.add(() => Promise.all(its.map((proxy) => proxy.close())));
      proxies.push(...its);
      its[0].add(lag.fault);
      const all = { ...settings((kind) => its[SERVICES.indexOf(kind)].address), ...env, ...own };
      return owned(new Part({ name, label: client, env: all, logFile: join(logDir, `${client}.log`), onTrouble }));
    };

    const { privateKey, publicKey } = newTicketKeys();
    const signing = { TORPOR_TICKET_PRIVATE_KEY: privateKey };
    const edge = await part('edge', 'edge', { ...signing, TORPOR_LISTEN: '127.0.0.1', TORPOR_PORT: '0' });
    const workers = await part('workers', 'workers', signing);
    const hosts: HostMachine[] = [];
    for (const id of HOST_IDS) {
      const paths = { dataDir: join(dataDir, 'hosts', id), runDir: join(runDir, id) };
      const agent = await part('host-agent', id, {
        TORPOR_HOST_ID: id,
        TORPOR_HOST_DATA_DIR: paths.dataDir,
        TORPOR_HOST_RUN_DIR: paths.runDir,
        TORPOR_HOST_MEMORY_MIB: `${HOST_MEMORY_MIB}`,
        TORPOR_HOST_PUBLISH_EARLY: '0',
        TORPOR_TICKET_PUBLIC_KEY: publicKey,
        TORPOR_HOST_BASES: 'none',
        TORPOR_HOST_SPARE_JAILS: '2',
        TORPOR_VMM: 'qemu',
        TORPOR_EGRESS_NAMESPACE: 'none',
      });
      const host = new HostMachine(id, paths, agent);
      undo.add(() => host.powerOff());
      hosts.push(host);
    }
    const parts = [...Object.values(services), edge, workers, ...hosts.map(({ agent }) => agent)];
    const startAll = async (): Promise<void> => {
      const starts = parts.map((each) => each.start());
      await Promise.allSettled(starts);
      await Promise.all(starts);
    };
    await startAll();

    return {
      dataDir,
      logDir,
      apiKey: secret,
      ticketKey: signingKey(privateKey),
      crashes,
      services,
      edge,
      workers,
      hosts,
      lag,
      /** These three go straight to the servers, past every proxy. */
      table,
      queues: new Queues(address('sqs')),
      settings: settings(address),
      /** The proxies of one client, or of one service, or both. */
      proxies: ({ client, service }: { client?: string; service?: ServiceKind } = {}): FaultProxy[] =>
        proxies.filter(
          (proxy) => (client ?? proxy.client) === proxy.client && (service ?? proxy.service) === proxy.service,
        ),
      writesSettled: () => Promise.all(proxies.map((proxy) => proxy.writesSettled())),
      startAll,
      /** Kills whatever still runs. */
      async remove({ keepData = Boolean(process.env.TORPOR_TEST_KEEP) } = {}): Promise<void> {
        keepsData = keepData;
        await undo.run();
      },
    };
  });
}
