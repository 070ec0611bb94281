// Clients that send requests ahead, on real sockets.
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { connect } from 'node:net';
import { expect, onTestFinished, test } from 'vitest';
import { onUpgrade } from '../../shared/http/upgrade.ts';
import { machineAddresses } from '../../shared/network/address-policy.ts';
import { relayRequest } from '../../shared/network/http-relay.ts';
import { NetworkNamespace } from '../../shared/system/network-namespace.ts';
import { eventually } from '../support/stack.ts';

const get = (more = '') => `GET / HTTP/1.1\r\nHost: a\r\n${more}\r\n`;

async function serve(listener) {
  const server = createServer(listener).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  return { server, host: '127.0.0.1', port: server.address().port };
}

test('an upgrade that is not wanted, behind an unanswered request, ends the connection', async () => {
  let requests = 0;
  const { server, host, port } = await serve(() => requests++);
  onUpgrade(server, () => undefined);
  const client = connect(port, host).on('error', () => {});
  client.resume().write(get() + get('Connection: Upgrade\r\nUpgrade: h2c\r\n'));
  await eventually(() => client.destroyed || requests > 1);
  expect([client.destroyed, requests]).toEqual([true, 1]);
});

test('a client that leaves frees the relays of all its requests, the queued ones too', async () => {
  const open = new Set();
  const { host, port } = await serve((request, response) => {
    open.add(request.socket.once('close', () => open.delete(request.socket)));
    response.write('endless');
  });
  const relay = { target: { host, port, path: '/', agent: false }, headers: [['Host', 'a']] };
  const front = await serve((request, response) => relayRequest(request, response, relay).catch(() => {}));
  const client = connect(front.port, front.host).resume();
  client.write(get().repeat(5));
  await eventually(() => open.size === 5);
  client.destroy();
  await eventually(() => open.size === 0);
});

test("an address on a link without a carrier is still the machine's own", async () => {
  const namespace = NetworkNamespace.create();
  onTestFinished(() => namespace.close());
  const addresses = namespace.within(() => {
    const input = 'tuntap add idle0 mode tap\naddress add 172.17.0.1/16 dev idle0\nlink set idle0 up\n';
    execFileSync('ip', ['-batch', '-'], { input });
    return machineAddresses();
  });
  expect(addresses).toEqual(['172.17.0.1']);
});
