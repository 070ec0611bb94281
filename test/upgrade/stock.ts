// Stores one of everything through the release's own SDK, CLI and server.
import { randomBytes } from 'node:crypto';
import { chmodSync } from 'node:fs';
import { join } from 'node:path';
import { expect } from 'vitest';
import { GIB } from '../../shared/units.ts';
import { eventually, SHAPE } from '../support/stack.ts';
import { lay } from '../sync/support.ts';
import { outputUntil, reachableSites, sh, startRememberer, tell } from './guest.ts';

/** Every secret has this in it. */
export const SECRET_MARK = 'secret of ';
/** The values of variables. No command line or output has one, since those are stored in clear. */
export const SECRETS = {
  paused: 'secret of the paused sandbox: é "$HOME"',
  running: 'secret of the running sandbox',
  destroyed: 'secret of the destroyed sandbox',
  trigger: 'secret of a trigger',
  template: 'secret of a template',
};
export const PREVIEW_TOKEN = 'a-long-preview-token';
export const QUOTA_BYTES = 3 * GIB;
export const BLOB = randomBytes(1024 * 1024);
export const REMOTE = '/root/project';
export const PROJECT = {
  '.gitignore': '.env\n',
  '.env': 'LOCAL_ONLY=1\n',
  'private.key': 'key',
  'run.sh': '#!/bin/sh\necho ran\n',
  'edited-here.txt': 'first',
  'edited-there.txt': 'first',
  'deleted-here.txt': 'first',
  'deleted-there.txt': 'first',
};

const DOCKERFILE = `FROM devbox:1
ARG KEY
ENV PATH=/opt/tool/bin:$PATH GREETING=hello TOOL_KEY=$KEY
COPY greet /opt/tool/bin/greet
RUN useradd --create-home app
USER app
WORKDIR /home/app
`;

async function stockAccounts(torpor) {
  await torpor.rates.set({ vcpu_hour: 7, gib_hour: 3 });
  const account = await torpor.accounts.create('team');
  await torpor.accounts.grant('team', { credits: 25, note: 'welcome' });
  await torpor.accounts.setQuotas('team', { concurrent_sandboxes: 0 });
  const [key, revokedKey] = [await torpor.keys.create({ name: 'ci' }), await torpor.keys.create({ name: 'leaked' })];
  await torpor.keys.revoke('leaked');
  return { account, key, revokedKey };
}

/** The sandbox that has everything, with its checkpoint, its fork and a destroyed relative. */
async function stockFamily(torpor, cli, home) {
  const create = {
    name: 'paused',
    shape: SHAPE,
    idempotencyKey: 'create-paused',
    envs: { SECRET: SECRETS.paused },
    labels: { team: 'évals' },
    egress: ['mirror.test'],
    bandwidth_quota_bytes: QUOTA_BYTES,
    networks: [{ id: 'backend' }],
    disks: [{ disk_id: 'data', mount_path: '/mnt/data', sub_path: 'work' }],
    ingress_enabled: true,
    ingress_token: PREVIEW_TOKEN,
  };
  const paused = await torpor.sandboxes.create(create);
  await paused.files.write('/srv/blob', BLOB);
  await paused.files.write('/srv/page.txt', 'a page');
  const server = await paused.processes.start('python3 -u -m http.server 8000', { cwd: '/srv' });
  const rememberer = await startRememberer(paused);
  const terminal = await paused.terminal();
  await terminal.write('kept=6; echo "set $((kept + 1))"\n');
  await outputUntil(terminal, /set 7/);
  await outputUntil(server, /Serving/);
  await sh(paused, 'echo before >/mnt/data/before.txt');
  expect(await reachableSites(paused)).toEqual(['mirror.test']);
  const { token } = await paused.token.create();

  const local = join(home, 'project');
  lay(local, PROJECT);
  chmodSync(join(local, 'private.key'), 0o600);
  await cli('sync', 'paused', local, REMOTE, '--once');

  await tell(paused, 'one');
  await cli('checkpoint', 'paused', 'green');
  await tell(paused, 'two');
  const fork = await paused.fork({ name: 'fork', disks: [], ingress_token: null });
  await tell(fork, 'forked');
  await fork.pause();

  const envs = { SECRET: SECRETS.destroyed };
  const destroyed = await paused.fork({ name: 'destroyed', disks: [], envs, egress: ['second.test'] });
  await tell(destroyed, 'doomed');
  await destroyed.checkpoint({ name: 'orphan' });
  await destroyed.destroy();
  return { create, token, local, rememberer, terminal, paused, fork, destroyed };
}

async function stockTriggers(torpor) {
  const command = { cmd: 'sh', args: ['-c', 'cat; echo; printf %s "$KEY" | sha256sum'], env: { KEY: SECRETS.trigger } };
  await torpor.triggers.create({ name: 'wakes', sandbox_id: 'paused', command });
  const probe = 'for site in mirror.test second.test; do curl -sf -m 60 -o /dev/null $site && echo $site; done';
  const args = ['-c', `${probe}; printf %s "$KEY$SECRET" | sha256sum`];
  await torpor.triggers.create({ name: 'forks', fork: { snapshot_id: 'green' }, command: { ...command, args } });
  // This run leaves its sandbox paused.
  const run = await torpor.triggers.waitForRun(await torpor.triggers.fire('wakes', { event: 'old', event_id: 'old' }));
  expect(run.status).toBe('succeeded');
  return run;
}

export async function stock({ release, cliEnv, home }, { url, apiKey }, { store, receiver }) {
  const torpor = new release.Torpor({ url, apiKey });
  const cli = (...args) => release.torpor(args, cliEnv);

  const accounts = await stockAccounts(torpor);
  const webhook = await torpor.webhooks.create({ url: receiver.url, events: ['sandbox.paused'] });
  const ping = await torpor.webhooks.ping(webhook.id);
  await cli('network', 'create', 'backend');
  await torpor.buckets.register({ name: 'data', config: store.config, credentials: store.credentials });
  const family = await stockFamily(torpor, cli, home);
  const run = await stockTriggers(torpor);

  const context = join(home, 'context');
  lay(context, { greet: '#!/bin/sh\necho "$GREETING from $(whoami) in $PWD"\n' });
  const build_args = { KEY: SECRETS.template };
  await torpor.templates.build({ name: 'app', dockerfile: DOCKERFILE, context, build_args, shape: SHAPE });

  const firstExample = await release.example('second-run', [], { TORPOR_URL: url, TORPOR_API_KEY: apiKey });

  await cli('create', 'running', '--shape', SHAPE, '--network', 'backend', '--env', `SECRET=${SECRETS.running}`);
  const running = await torpor.sandboxes.get('running');
  await startRememberer(running);
  await tell(running, 'awake');

  const delivered = () => torpor.webhooks.deliveries(webhook.id, { status: 'delivered' }).all();
  await eventually(async () => (await delivered()).some(({ event }) => event.id === ping.event.id));
  return { ...accounts, ...family, webhook, ping, run, firstExample, running, until: new Date() };
}

/** What the API says of the stock, leaving out what a stop changes. `torpor` is a client of either version. */
export async function describeStock(torpor, { paused, fork, destroyed, run, until }) {
  const sandboxes = await Promise.all([paused, fork, destroyed].map(({ id }) => torpor.sandboxes.get(id)));
  const { members, ...network } = await torpor.networks.get('backend');
  const { running_ms, microcredits, rows } = await torpor.usage.get({ to: until, group_by: 'sandbox' });
  return {
    sandboxes: sandboxes.map(({ info }) => info),
    bandwidth: await sandboxes[0].network.bandwidth(),
    attachments: await sandboxes[0].buckets.list().all(),
    token: await sandboxes[0].token.get(),
    checkpoints: await torpor.checkpoints.list().all(),
    template: await torpor.templates.get('app'),
    network: { ...network, members: members.map(({ name, ip }) => `${name} ${ip}`).sort() },
    buckets: await torpor.buckets.list().all(),
    triggers: await torpor.triggers.list().all(),
    run: await torpor.triggers.getRun(run.trigger_id, run.id),
    webhooks: await torpor.webhooks.list().all(),
    keys: await torpor.keys.list().all(),
    account: await torpor.accounts.get('team'),
    grants: await torpor.accounts.grants('team').all(),
    rates: await torpor.rates.get(),
    usage: {
      running_ms,
      microcredits,
      bySandbox: Object.fromEntries(rows.map((row) => [row.group, [row.running_ms, row.microcredits]])),
    },
  };
}
