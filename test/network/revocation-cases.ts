import { once } from 'node:events';
import { expect, test } from 'vitest';
import WebSocket from 'ws';
import { Torpor } from '../../sdk/index.ts';
import { whenClosed } from '../../shared/network/splice.ts';
import { visit } from '../access/support.ts';
import { collect, eventually, SHAPE } from '../support/stack.ts';
import { listenTo } from './support.ts';

export function revocationCases(rig) {
  const clientWith = (apiKey) => new Torpor({ url: rig.stack.url, apiKey });

  test('revoking a key cuts its tunnel, shells and streams, and ends its shells and commands in the guest', async () => {
    const { id, api_key } = await rig.stack.api.call('POST', '/v1/keys', {});
    const sandbox = await clientWith(api_key).sandboxes.get(rig.box.id);
    const [tunnel, shell] = [await sandbox.network.connect(7), await sandbox.network.connectShell()];
    const webSocket = new WebSocket(await sandbox.network.shellUrl()).on('error', () => {});
    const prompted = once(webSocket, 'message');
    const open = new Set([tunnel, shell, webSocket]);
    for (const socket of [tunnel, shell])
      whenClosed(
        socket.on('error', () => {}),
        () => open.delete(socket),
      );
    webSocket.once('close', () => open.delete(webSocket));
    await Promise.all([listenTo(tunnel)(/ready/), listenTo(shell)(/root@/), prompted]);
    const process = await sandbox.processes.start('sleep 7001');
    const raw = { cmd: 'sleep', args: ['7002'] };
    const endings = [
      collect(process.output()),
      sandbox.exec('sleep 7003'),
      clientWith(api_key).transport.call('POST', `${rig.box.path}/exec`, raw),
    ].map((call) => call.catch((error) => error.status));
    const living = async () => {
      const { processes } = await rig.box.call('GET', '/processes');
      const shells = processes.filter(({ kind, leader_exited }) => kind === 'pty' && !leader_exited);
      return `${shells.length} ${await rig.box.sh("pgrep -axf 'sleep 700[0-9]' | grep -o '700.' | sort | xargs")}`;
    };
    await eventually(async () => (await living()).endsWith('7001 7002 7003'));
    const shellsBefore = Number.parseInt(await living(), 10);

    await rig.stack.api.call('DELETE', `/v1/keys/${id}`);
    await eventually(() => open.size === 0, 'the connections to close');
    expect(await Promise.all(endings)).toEqual([401, 401, 401]);
    // A managed process belongs to the sandbox, and not to the call that started it.
    await eventually(async () => (await living()) === `${shellsBefore - 2} 7001`);
  });

  test("the SDK's new sandboxes and forks have private previews, and a source's link opens no fork", async () => {
    const torpor = clientWith(rig.stack.apiKey);
    const source = await torpor.sandboxes.get(rig.box.id);
    const statusOf = async (link) => (await visit(rig.stack.url, link)).status;
    await rig.box.call('PATCH', '', { ingress_enabled: true, ingress_token: null });
    const paused = { start_paused: true, auto_resume: false };
    const made = [
      await torpor.sandboxes.create({ shape: SHAPE, ingress_enabled: true }),
      await source.fork({ ...paused, ingress_enabled: true }),
      ...(await source.forkMany(1, { ...paused, ingress_enabled: true })),
    ];
    for (const { network } of made) expect(await statusOf(new URL(network.previewUrl(3000)).origin)).toBe(401);

    await source.update({ ingress_access: 'private' });
    const fork = await source.fork(paused);
    const [link, forkLink] = [source, fork].map(({ network }) => new URL(network.previewUrl(3000)));
    const tried = [link, link.origin, `${forkLink.origin}${link.pathname}`, forkLink];
    // The fork's own link gets past the token, to a sandbox that may not be woken.
    expect(await Promise.all(tried.map(statusOf))).toEqual([200, 401, 401, 503]);
  });
}
