import { expect, test } from 'vitest';
import { Torpor } from '../../sdk/index.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { launch, TORPOR } from '../cli/support.ts';
import { eventually } from '../support/stack.ts';
import { beginVisit, useDeployments, visit } from './support.ts';

const deployment = useDeployments();

async function withSdk() {
  const rig = await deployment();
  const { secret } = await rig.newKey();
  const handle = (apiKey = secret) => new Torpor({ url: rig.url, apiKey }).sandboxes.get(rig.id);
  const statusOf = async (link) => (await visit(rig.otherUrl, link)).status;
  return { ...rig, secret, handle, statusOf, sandbox: await handle(), bare: `http://${rig.id.slice(3)}-80.localhost` };
}

test('previews that the SDK switches on need a token, which its link holds and the guest never sees', async () => {
  const { sandbox, handle, statusOf, bare, otherUrl, world, id } = await withSdk();
  await sandbox.update({ ingress_enabled: true });
  expect(await statusOf(bare)).toBe(401);
  const link = sandbox.network.previewUrl(80);
  const token = link.split('/').at(-1);
  expect((await handle()).network.previewUrl(80)).toBe(link);
  expect(JSON.stringify(await getSandbox(world.table, id))).not.toContain(token);
  expect(await statusOf(`${link}x`)).toBe(401);

  for (const [suffix, path] of Object.entries({ '': '/', '/': '/', '?a=1': '/?a=1', '/api/x?a=1': '/api/x?a=1' })) {
    const { text } = await visit(otherUrl, `${link}${suffix}`, { accept: 'text/html', 'sec-fetch-mode': 'cors' });
    expect(JSON.parse(text)[0]).toBe(path);
    expect(text).not.toContain(token);
  }
  const { response } = await visit(otherUrl, `${link}/page`, { 'sec-fetch-mode': 'navigate' });
  expect([response.statusCode, response.headers.location]).toEqual([303, `${bare}/page`]);
  for (const headers of [{ cookie: response.headers['set-cookie'][0].split(';')[0] }, { 'x-preview-token': token }]) {
    expect((await visit(otherUrl, bare, headers)).status).toBe(200);
  }
});

test('switching on again keeps a private link and a public one, and only asking changes either', async () => {
  const { sandbox, statusOf, bare, account, path } = await withSdk();
  await account.call('PATCH', path, { ingress_enabled: true });
  await sandbox.update({ ingress_enabled: true });
  expect([sandbox.network.previewUrl(80), await statusOf(bare)]).toEqual([bare, 200]);

  await sandbox.update({ ingress_enabled: false });
  await sandbox.update({ ingress_enabled: true });
  const link = sandbox.network.previewUrl(80);
  for (const change of [{ ingress_enabled: false }, { ingress_enabled: true }, { ingress_access: 'private' }]) {
    await sandbox.update(change);
  }
  await account.call('PATCH', path, { ingress_enabled: true });
  expect([await statusOf(bare), await statusOf(link)]).toEqual([401, 200]);

  await sandbox.update({ ingress_token: 'a-token-of-my-choosing' });
  const links = [link, sandbox.network.previewUrl(80), `${bare}/?torpor_preview_token=a-token-of-my-choosing`];
  expect(await Promise.all(links.map(statusOf))).toEqual([401, 200, 200]);
  const contradiction = sandbox.update({ ingress_access: 'public', ingress_token: 'a-token-of-my-choosing' });
  await expect(contradiction).rejects.toThrow('ingress_token cannot be given for a public preview');
  await sandbox.update({ ingress_enabled: true, ingress_access: 'public' });
  expect([await statusOf(bare), await statusOf(link)]).toEqual([200, 200]);
});

test("a link that was shown to a sandbox token ends with that token, and the owner's does not", async () => {
  const { sandbox, handle, statusOf, otherUrl } = await withSdk();
  await sandbox.update({ ingress_enabled: true });
  const held = await handle((await sandbox.token.create()).token);
  const links = [held, sandbox].map(({ network }) => network.previewUrl(80));
  const [theirs, ours] = links.map((link) => beginVisit(otherUrl, `${link}/events`));
  await eventually(() => theirs.text && ours.text);
  await sandbox.token.revoke();
  await eventually(() => theirs.closed);
  expect([ours.closed, ...(await Promise.all(links.map(statusOf)))]).toEqual([false, 401, 200]);
});

test.for([
  ['the token is rotated', 'private', (sandbox) => sandbox.network.rotatePreviewToken()],
  ['it becomes private', 'public', (sandbox) => sandbox.update({ ingress_access: 'private' })],
  ['previews are switched off', 'public', (sandbox) => sandbox.update({ ingress_enabled: false })],
])('the edge cuts an open preview when %s, even if the host does not', async ([, ingress_access, end]) => {
  const { sandbox, host, otherUrl } = await withSdk();
  await sandbox.update({ ingress_enabled: true, ingress_access });
  const stream = beginVisit(otherUrl, `${sandbox.network.previewUrl(80)}/events`);
  await eventually(() => stream.text);
  await end(sandbox);
  await eventually(() => stream.closed && host.open.size === 0);
  expect(stream.response.complete).toBe(false);
});

test('the CLI switches on private previews, and public ones only when asked', async () => {
  const { url, secret, id, statusOf, bare } = await withSdk();
  const env = { PATH: process.env.PATH, TORPOR_URL: url, TORPOR_API_KEY: secret };
  const torpor = async (...args) => {
    const { stdout, stderr } = await launch([TORPOR, ...args], { env }).done;
    expect(stderr).toBe('');
    return stdout.trim();
  };
  await torpor('set', id, '--previews');
  expect(await statusOf(bare)).toBe(401);
  const first = await torpor('preview', id, '80');
  expect(await statusOf(first)).toBe(200);
  const second = await torpor('preview', id, '80', '--rotate');
  expect([await statusOf(first), await statusOf(second)]).toEqual([401, 200]);
  expect(JSON.parse(await torpor('preview', id, '80', '--public', '--json'))).toEqual({ url: bare, public: true });
  await torpor('set', id, '--private');
  expect(await statusOf(bare)).toBe(401);
});
