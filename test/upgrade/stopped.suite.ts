// The release stores one of everything and stops cleanly. This checkout then opens its data folder, and uses each thing.
// The cases share one stack, and run in order.
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createReadStream, readFileSync, rmSync, statSync } from 'node:fs';
import { get } from 'node:http';
import { join } from 'node:path';
import { buffer, text } from 'node:stream/consumers';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { Torpor } from '../../sdk/index.ts';
import { programPath } from '../../shared/programs.ts';
import { Undo } from '../../shared/undo.ts';
import { startStore } from '../buckets/support.ts';
import { isSignedBy, startReceiver } from '../events/support.ts';
import { collect, eventually, SHAPE } from '../support/stack.ts';
import { lay, look } from '../sync/support.ts';
import { outputUntil, reachableSites, sh, tell } from './guest.ts';
import { newInstallation } from './installation.ts';
import {
  BLOB,
  describeStock,
  PREVIEW_TOKEN,
  PROJECT,
  QUOTA_BYTES,
  REMOTE,
  SECRET_MARK,
  SECRETS,
  stock,
} from './stock.ts';

const undo = new Undo();
let installation;
let store;
let receiver;
/** What the release stored, and what it said of that. */
let old;
let stack;
let torpor;

beforeAll(async () => {
  store = await startStore(undo);
  receiver = await startReceiver();
  undo.add(receiver.close);
  installation = await newInstallation(undo);
  const { release, current } = installation;

  const oldStack = await installation.up(release);
  old = await stock(installation, oldStack, { store, receiver });
  const oldClient = new release.Torpor(oldStack);
  old.apiKey = oldStack.apiKey;
  old.description = await describeStock(oldClient, old);
  old.trail = await old.paused.events().all();
  old.buildLog = await collect(oldClient.templates.logs('app'));
  old.clearItems = await installation.itemsWith(SECRET_MARK);
  expect(await oldStack.stop()).toBe(0);

  old.bucketCanShrink = await bucketCanShrink();
  await installation.copyCache();
  stack = await installation.up(current);
  torpor = new Torpor(stack);
});
afterAll(() => undo.run());

const sha256 = (data) => createHash('sha256').update(data).digest('hex');
const named = (name) => torpor.sandboxes.get(name);
const withKey = (apiKey) => new Torpor({ url: stack.url, apiKey, retries: 0 });
const agentOf = (sandbox) => sh(sandbox, 'sha256sum /run/torpor/tools/guest-agent.mjs | cut -c -64');
const fire = async (trigger, event) => torpor.triggers.waitForRun(await torpor.triggers.fire(trigger, event));

/** The four bytes at offset 52 of SQLite's header are zero unless the file has `auto_vacuum`. */
async function bucketCanShrink() {
  const file = join(installation.dataDir, 'services', 's3', 'fauxqs.db');
  return (await buffer(createReadStream(file, { start: 52, end: 55 }))).readUInt32BE() !== 0;
}

/** Asks for a page below a sandbox's preview URL. Node does not resolve such names everywhere. */
async function preview(sandbox, headers = {}) {
  const { host, pathname } = new URL(`${sandbox.network.previewUrl(8000)}/page.txt`);
  const [response] = await once(
    get(`${stack.url}${pathname}`, { agent: false, headers: { host, ...headers } }),
    'response',
  );
  return { status: response.statusCode, body: await text(response) };
}

describe('records', () => {
  // This comes first, so that every later case reads variables that the migration has sealed.
  test('variables that were stored in clear are sealed, though nobody touches their items', async () => {
    const kinds = new Set(old.clearItems.map((key) => key.split('#')[0]));
    expect([...kinds]).toEqual(expect.arrayContaining(['SANDBOX', 'CHECKPOINT', 'ACCOUNT', 'TEMPLATE']));
    await installation.expectNoItemWith(SECRET_MARK);
  });

  test('everything is described as the release described it, to either SDK', async () => {
    expect(old.description.sandboxes.map(({ status }) => status)).toEqual(['paused', 'paused', 'destroyed']);
    expect(await describeStock(torpor, old)).toMatchObject(old.description);
    expect(await describeStock(new installation.release.Torpor(stack), old)).toMatchObject(old.description);
  });

  test('lists and totals have every sandbox', async () => {
    const listed = await torpor.sandboxes.list().all();
    expect(listed.map(({ name, status }) => `${name} ${status}`)).toEqual([
      'running paused',
      'second-run paused',
      'destroyed destroyed',
      'fork paused',
      'paused paused',
    ]);
    expect((await torpor.whoami()).stats).toMatchObject({ running: 0, paused: 4 });
    await expect(torpor.sandboxes.create({ name: 'fork', shape: SHAPE })).rejects.toMatchObject({ status: 409 });
  });

  test('the audit trail and the build log are whole', async () => {
    expect(old.trail.map(({ type }) => type)).toEqual(expect.arrayContaining(['transition', 'command', 'network']));
    const trail = await (await named('paused')).events().all();
    expect(trail.filter(({ id }) => old.trail.some((event) => event.id === id))).toMatchObject(old.trail);
    expect(old.buildLog.map(({ line }) => line).join('\n')).toContain('useradd');
    expect(await collect(torpor.templates.logs('app'))).toMatchObject(old.buildLog);
  });

  test("keys work, a revoked one does not, and an account's credit and quota hold", async () => {
    expect(stack.apiKey).toBe(old.apiKey);
    expect(await withKey(old.key.api_key).whoami()).toMatchObject({ key_id: old.key.id, operator: false });
    await expect(withKey(old.revokedKey.api_key).whoami()).rejects.toMatchObject({ status: 401 });
    const team = withKey(old.account.api_key);
    expect(await team.whoami()).toMatchObject({ user_id: old.account.id, credits: 525 });
    await expect(team.sandboxes.create({ shape: SHAPE })).rejects.toMatchObject({ status: 429 });
  });

  test('a create that is repeated with its idempotency key gives the same sandbox', async () => {
    const { idempotencyKey, ...body } = old.create;
    const response = await fetch(`${stack.url}/v1/sandboxes`, {
      method: 'POST',
      headers: { 'x-api-key': stack.apiKey, 'content-type': 'application/json', 'idempotency-key': idempotencyKey },
      body: JSON.stringify(body),
    });
    expect((await response.json()).data).toMatchObject({ id: old.paused.id });
  });

  test('a destroyed sandbox stays destroyed, and keeps its usage', async () => {
    const destroyed = await torpor.sandboxes.get(old.destroyed.id);
    await expect(destroyed.resume()).rejects.toMatchObject({ status: 409 });
    const { running_ms, microcredits } = await destroyed.usage();
    expect(running_ms).toBeGreaterThan(0);
    expect([running_ms, microcredits]).toEqual(old.description.usage.bySandbox[destroyed.id]);
  });
});

describe("the paused sandbox, through the release's guest agent", () => {
  let paused;
  beforeAll(async () => {
    paused = await named('paused');
  });

  test('it resumes with its process, its files and its variables', async () => {
    await paused.resume();
    expect(await agentOf(paused)).toBe(sha256(readFileSync(join(installation.release.root, 'dist/guest-agent.js'))));
    expect(await tell(paused, 'upgraded')).toBe('one two upgraded');
    expect(await outputUntil(await paused.processes.get(old.rememberer.id), /\n/)).toBe('listening\n');
    expect(sha256(await paused.files.read('/srv/blob'))).toBe(sha256(BLOB));
    expect(await sh(paused, 'echo "$SECRET"')).toBe(SECRETS.paused);
  });

  test('commands take input, give both streams and an exit code, and time out', async () => {
    expect(await paused.exec('tr a-z A-Z; echo err >&2; exit 3', { stdin: 'in' })).toMatchObject({
      stdout: 'IN',
      stderr: 'err\n',
      exit_code: 3,
    });
    expect(await sh(paused, 'whoami; pwd; echo $A', { user: 'nobody', cwd: '/srv', env: { A: 'b' } })).toBe(
      'nobody\n/srv\nb',
    );
    expect(await paused.exec('sleep 600', { timeout_ms: 500 })).toMatchObject({ timed_out: true });
  });

  test('a command that starts a server returns, and the server lives on', async () => {
    const pid = await sh(paused, 'sleep 600 & echo $!', { timeout_ms: 120_000 });
    expect(await sh(paused, `cat /proc/${pid}/comm; kill ${pid}`)).toBe('sleep');
  });

  test('its terminal carries on, and a new one opens', async () => {
    const terminal = await paused.processes.get(old.terminal.id);
    await terminal.write('echo "times $((kept * 7))"\n');
    expect(await outputUntil(terminal, /times \d+/)).toMatch(/set 7.*times 42/s);
    const fresh = await paused.terminal({ rows: 31, cols: 97 });
    await fresh.write('stty size; exit\n');
    expect(await outputUntil(fresh, /\d+ \d+\r/)).toContain('31 97');
  });

  test('files are written, moved, listed, copied and removed', async () => {
    await paused.files.mkdir('/srv/new/empty');
    await paused.files.write('/srv/new/draft', 'é', { mode: 0o600 });
    await paused.files.move('/srv/new/draft', '/srv/new/final');
    expect(await sh(paused, 'stat -c "%a %U" /srv/new/final; cat /srv/new/final')).toBe('600 root\né');
    expect((await paused.files.list('/srv/new').all()).map(({ name }) => name)).toEqual(['empty', 'final']);
    const copy = join(installation.home, 'copy');
    await paused.files.download('/srv/new', copy);
    expect(look(copy)).toEqual({ empty: null, final: 'é' });
    await paused.files.remove('/srv/new', { recursive: true });
    await paused.files.upload(copy, '/srv/back');
    expect(await sh(paused, 'ls /srv; cat /srv/back/final')).toBe('back\nblob\npage.txt\né');
  });

  test('its egress rules hold, and its traffic is added to the old count', async () => {
    expect(await reachableSites(paused)).toEqual(['mirror.test']);
    const { quota_bytes, used_bytes } = await paused.network.bandwidth();
    expect(quota_bytes).toBe(QUOTA_BYTES);
    expect(used_bytes).toBe(2 * old.description.bandwidth.used_bytes);
    expect(used_bytes).toBeGreaterThan(0);
  });

  test('its preview needs the same token at the same URL, and has a link too', async () => {
    expect(await preview(old.paused)).toMatchObject({ status: 401 });
    expect(await preview(old.paused, { 'x-preview-token': PREVIEW_TOKEN })).toEqual({ status: 200, body: 'a page' });
    expect(await preview(paused)).toEqual({ status: 200, body: 'a page' });
  });

  test('its token works for it alone, until it is revoked', async () => {
    const { sandboxes } = withKey(old.token);
    expect(await sh(await sandboxes.get(paused.id), 'hostname')).toBe('paused');
    await expect(sandboxes.get(old.fork.id)).rejects.toMatchObject({ status: 404 });
    await paused.token.revoke();
    await expect(sandboxes.get(paused.id)).rejects.toMatchObject({ status: 401 });
  });

  test('its bucket is mounted with the stored keys', async () => {
    await store.put('work/outside.txt', 'outside\n');
    expect(await sh(paused, 'cd /mnt/data; cat before.txt outside.txt | tee after.txt')).toBe('before\noutside');
    await eventually(async () => (await store.text('work/after.txt').catch(() => '')) === 'before\noutside\n');
  });

  const sync = () => installation.current.torpor(['sync', 'paused', old.local, REMOTE, '--once'], installation.cliEnv);

  test('the first sync after the upgrade does not send a file that the guest has stopped ignoring', async () => {
    await sh(paused, ': >.gitignore', { cwd: REMOTE });
    await expect(sync()).rejects.toThrow(/exit 2.*Held back \.gitignore/s);
    expect(await paused.files.exists(`${REMOTE}/.env`)).toBe(false);
    await paused.files.write(`${REMOTE}/.gitignore`, PROJECT['.gitignore']);
  });

  test('a sync carries on from the agreed state, so edits are no conflicts and deletions are carried', async () => {
    lay(old.local, { 'edited-here.txt': 'here' });
    rmSync(join(old.local, 'deleted-here.txt'));
    await sh(paused, 'printf there >edited-there.txt; rm deleted-there.txt', { cwd: REMOTE });
    await sync();

    const { 'deleted-here.txt': _here, 'deleted-there.txt': _there, ...kept } = PROJECT;
    const { '.env': localOnly, ...shared } = { ...kept, 'edited-here.txt': 'here', 'edited-there.txt': 'there' };
    expect(look(old.local)).toEqual({ ...shared, '.env': localOnly });
    const copy = join(installation.home, 'remote');
    await paused.files.download(REMOTE, copy);
    expect(look(copy)).toEqual(shared);
    // The release sent this file as 0644, and that must not come back.
    expect(statSync(join(old.local, 'private.key')).mode & 0o777).toBe(0o600);
    expect(await sh(paused, 'stat -c %a private.key', { cwd: REMOTE })).toBe('600');
  });

  test('the sandbox that was left running wakes, and reaches it over their network', async () => {
    const running = await named('running');
    expect(await tell(running, 'again')).toBe('awake again');
    expect(await sh(running, 'echo "$SECRET"; curl -sf -m 60 paused:8000/page.txt')).toBe(`${SECRETS.running}\na page`);
    await running.pause();
  });

  test('a trigger knows its old event, and runs a new one with its variables', async () => {
    expect(await torpor.triggers.fire('wakes', { event: 'old', event_id: 'old' })).toMatchObject({
      id: old.run.id,
      duplicate: true,
    });
    const stdout = `new\n${sha256(SECRETS.trigger)}  -\n`;
    expect(await fire('wakes', { event: 'new' })).toMatchObject({ status: 'succeeded', stdout });
    expect((await paused.refresh()).status).toBe('paused');
  });

  test('the webhook hears of that pause, and of an old event again, signed with its secret', async () => {
    const isNewPause = ({ type, data, timestamp }) =>
      type === 'sandbox.paused' && data.sandbox_id === paused.id && new Date(timestamp) > old.until;
    await eventually(() => receiver.events().some(isNewPause));
    const pings = () => receiver.events().filter(({ id }) => id === old.ping.event.id).length;
    const before = pings();
    await torpor.webhooks.retry(old.webhook.id, old.ping.event.id);
    await eventually(() => pings() > before);
    expect(receiver.requests.filter((request) => !isSignedBy(old.webhook.secret, request))).toEqual([]);
  });

  test('its new snapshot resumes, and a reboot puts the current agent on the same disk', async () => {
    expect(await tell(paused, 'twice')).toBe('one two upgraded twice');
    await paused.reboot();
    expect(await agentOf(paused)).toBe(sha256(readFileSync(programPath('guest-agent'))));
    expect(sha256(await paused.files.read('/srv/blob'))).toBe(sha256(BLOB));
    expect(await sh(paused, 'echo "$SECRET"; cat /mnt/data/before.txt')).toBe(`${SECRETS.paused}\nbefore`);
    await paused.pause();
  });
});

describe('copies', () => {
  test('a visit to its public preview wakes the fork, which has a memory of its own and forks again', async () => {
    expect(await preview(old.fork)).toEqual({ status: 200, body: 'a page' });
    const fork = await named('fork');
    expect(await tell(fork, 'upgraded')).toBe('one two forked upgraded');
    const child = await fork.fork();
    expect(await tell(child, 'child')).toBe('one two forked upgraded child');
    expect(await sh(child, 'echo "$SECRET"')).toBe(SECRETS.paused);
    await child.destroy();
  });

  test('the fork rolls back to the checkpoint', async () => {
    const fork = await named('fork');
    await fork.rollback('green');
    expect(await tell(fork, 'back')).toBe('one back');
  });

  test("a request from the release's guest to destroy itself only pauses the fork", async () => {
    const fork = await named('fork');
    await fork.processes.start('sleep 1; echo retire >/run/self');
    await fork.waitFor('paused');
    expect(fork.info.reason).toContain('self_destroy');
  });

  test.each([
    { checkpoint: 'green', words: 'one', secret: SECRETS.paused, site: 'mirror.test' },
    { checkpoint: 'orphan', words: 'one two doomed', secret: SECRETS.destroyed, site: 'second.test' },
  ])("a sandbox from the checkpoint $checkpoint has its source's memory and settings", async (source) => {
    const sandbox = await torpor.sandboxes.create({ snapshot_id: source.checkpoint });
    expect(await tell(sandbox, 'new')).toBe(`${source.words} new`);
    expect(await sh(sandbox, 'echo "$SECRET"')).toBe(source.secret);
    expect(await reachableSites(sandbox)).toEqual([source.site]);
    expect(sandbox.info.bandwidth_quota_bytes).toBe(QUOTA_BYTES);
    await sandbox.destroy();
  });

  test("a trigger's fork has the trigger's variables, and the checkpoint's variables and egress rules", async () => {
    const stdout = `mirror.test\n${sha256(SECRETS.trigger + SECRETS.paused)}  -\n`;
    expect(await fire('forks')).toMatchObject({ status: 'succeeded', stdout });
  });

  test('a sandbox from the template has its files, variables, user and folder', async () => {
    const sandbox = await torpor.sandboxes.create({ rootfs: 'app' });
    expect(await sh(sandbox, ['greet'])).toBe('hello from app in /home/app');
    expect(await sh(sandbox, 'echo "$TOOL_KEY"')).toBe(SECRETS.template);
    await sandbox.files.write('notes/first.txt', 'mine');
    expect(await sh(sandbox, 'stat -c %U /home/app/notes /home/app/notes/first.txt')).toBe('app\napp');
    await sandbox.destroy();
  });
});

describe("the release's clients", () => {
  const example = (name, args = [], env = {}) =>
    installation.release.example(name, args, { TORPOR_URL: stack.url, TORPOR_API_KEY: stack.apiKey, ...env });
  const cli = async (...args) => (await installation.release.torpor(args, installation.cliEnv)).trim();

  test('the example second-run finds the process that it left before the upgrade', async () => {
    const [, pid] = /This is run 1, answered by process (\d+)\./.exec(old.firstExample);
    expect(await example('second-run')).toMatch(new RegExp(`^This is run 2, answered by process ${pid}\\.`));
  });

  test('the example best-of-n picks the best fix', async () => {
    expect((await example('best-of-n')).split('\n')).toEqual([
      'Before: 3 of 5 tests pass.',
      '  skip centuries: 4',
      '  keep every fourth century: 5',
      '  delete the tests: 2',
      'After "keep every fourth century": 5 of 5 tests pass.',
      '',
    ]);
  });

  test('the example bucket-dataset adds up a dataset', async () => {
    const { config, credentials } = store;
    await store.put('dataset/sales.csv', 'city,sold\nOslo,3\nLima,4\nOslo,10\n');
    const keys = { AWS_ACCESS_KEY_ID: credentials.access_key, AWS_SECRET_ACCESS_KEY: credentials.secret_key };
    const totals = 'Lima,4\nOslo,13\n';
    expect(await example('bucket-dataset', [config.endpoint, config.bucket, config.region], keys)).toBe(totals);
    expect(await store.text('results/totals.csv')).toBe(totals);
  });

  test('the CLI finds the stack, and creates, copies, syncs, runs, rolls back, lists and removes', async () => {
    const folder = join(installation.home, 'tour');
    lay(folder, { 'notes.txt': 'notes' });
    expect(await cli('create', 'tour', '--shape', SHAPE, '--env', 'WORD=given', '--idle', '1h')).toBe('tour');
    await cli('cp', folder, 'tour:/srv/');
    await cli('checkpoint', 'tour', 'copied');
    await cli('exec', 'tour', 'echo spoilt >/srv/tour/notes.txt');
    await cli('rollback', 'tour', 'copied');
    await cli('sync', 'tour', folder, '/srv/synced', '--once');
    expect(await cli('exec', 'tour', 'echo $WORD; cat /srv/tour/notes.txt /srv/synced/notes.txt')).toBe(
      'given\nnotesnotes',
    );
    await expect(cli('exec', 'tour', 'exit 3')).rejects.toThrow('exit 3');
    expect(await cli('ls')).toMatch(/^tour +running/m);
    expect(await cli('events', 'tour')).toContain('creating -> running');
    await cli('rm', 'tour');
    expect(JSON.parse(await cli('ls', '--json')).map(({ name }) => name)).not.toContain('tour');
  });
});

describe('afterwards', () => {
  test('new usage is added to the old, which has not changed', async () => {
    const { usage } = old.description;
    expect(await torpor.usage.get({ to: old.until })).toMatchObject({
      running_ms: usage.running_ms,
      microcredits: usage.microcredits,
    });
    expect((await (await named('paused')).usage()).running_ms).toBeGreaterThan(usage.bySandbox[old.paused.id][0]);
  });

  test('the collector leaves all that is held, and a second start opens the folder again', async () => {
    const { current, dataDir } = installation;
    await current.torpor(['collect', '--data-dir', dataDir, '--grace', '0']);
    expect(await stack.stop()).toBe(0);
    stack = await installation.up(current);
    const { checked, damage } = JSON.parse(await current.torpor(['verify', '--data-dir', dataDir, '--json']));
    expect(damage).toEqual([]);
    expect(checked.snapshots).toBeGreaterThan(old.description.checkpoints.length);
    const running = await named('running');
    expect(await tell(running, 'last')).toBe('awake again last');
    expect(await sh(running, 'echo "$SECRET"')).toBe(SECRETS.running);
    expect(await installation.itemsWith(SECRET_MARK)).toEqual([]);
  });

  test("the embedded bucket's file has been rewritten into one that can shrink", async () => {
    expect([old.bucketCanShrink, await bucketCanShrink()]).toEqual([false, true]);
  });
});
