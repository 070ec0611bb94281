// A deployment on the user's own machines: the release's `torpor serve init` writes serve.env, host.env and secrets.key,
// and its `torpor host` a data folder. This checkout then runs from those files.
import { mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { Torpor } from '../../sdk/index.ts';
import { packageRoot } from '../../shared/programs.ts';
import { Undo } from '../../shared/undo.ts';
import { isSignedBy, startReceiver } from '../events/support.ts';
import { eventually } from '../support/stack.ts';
import { startMoto } from '../support/tools.ts';
import { openRelease, programsIn } from './release.ts';

const current = programsIn(packageRoot());
const folder = mkdtempSync('/var/tmp/torpor-test-');
const [config, hostConfig, hostDir] = ['etc/serve.env', 'etc/host.env', 'host'].map((name) => join(folder, name));
const undo = new Undo();
let apiKey;
let receiver;
let webhook;
let oldHost;
let torpor;

async function serve(programs) {
  const webhooksToLoopback = { TORPOR_EGRESS_NAMESPACE: '', TORPOR_EGRESS_ALLOW: '127.0.0.1' };
  const server = programs.start(['serve', '--config', config, '--port', '0', '--json'], webhooksToLoopback);
  undo.add(server.stop);
  return { url: (await server.ready()).url, apiKey, stop: server.stop };
}

/** Runs `torpor host` until it is ready, and gives the hosts that were active then. */
async function joinAndLeave(programs, client, env = {}) {
  const files = ['--config', hostConfig, '--data-dir', hostDir];
  const args = ['host', ...files, '--listen', '127.0.0.1', '--port', '0', '--vmm', 'qemu'];
  const host = programs.start(args, { TORPOR_HOST_PUBLISH_EARLY: '0', TORPOR_LOG_LEVEL: 'info', ...env });
  undo.add(host.stop);
  await eventually(() => host.log().includes('"message":"ready"'));
  const hosts = await client.hosts.list().all();
  expect(await host.stop()).toBe(0);
  return hosts.filter(({ status }) => status === 'active');
}

beforeAll(async () => {
  undo.add(() => process.env.TORPOR_TEST_KEEP || rmSync(folder, { recursive: true }));
  const release = await openRelease();
  const { endpoint } = await startMoto(undo);
  receiver = await startReceiver();
  undo.add(receiver.close);

  const names = ['--table', 'own', '--bucket', 'own-bucket', '--queue-prefix', 'own'];
  const endpoints = ['dynamodb', 'sqs', 's3'].flatMap((service) => [`--${service}-endpoint`, endpoint]);
  ({ apiKey } = JSON.parse(
    await release.torpor(['serve', 'init', '--config', config, ...names, ...endpoints, '--json']),
  ));
  const server = await serve(release);
  const client = new release.Torpor(server);
  webhook = await client.webhooks.create({ url: receiver.url });
  [oldHost] = await joinAndLeave(release, client, { TORPOR_CACHE_DIR: release.cacheDir });
  await server.stop();

  torpor = new Torpor(await serve(current));
});
afterAll(() => undo.run());

test('serve runs from the old serve.env, and opens secrets with the old secrets.key', async () => {
  expect(await torpor.whoami()).toMatchObject({ operator: true });
  await torpor.webhooks.ping(webhook.id);
  expect(isSignedBy(webhook.secret, await eventually(() => receiver.requests[0]))).toBe(true);
});

test('a host joins from the old host.env and data folder, under the same id and with the same compatibility key', async () => {
  const { id, compatibility_key } = oldHost;
  expect(await joinAndLeave(current, torpor)).toMatchObject([{ id, compatibility_key }]);
});

test('init accepts the old files, and makes no second operator key', async () => {
  expect(JSON.parse(await current.torpor(['serve', 'init', '--config', config, '--json']))).toEqual({
    config,
    hostConfig,
  });
});
