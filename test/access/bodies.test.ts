import { afterEach, expect, test, vi } from 'vitest';
import { sleep } from '../../shared/async.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { scaled } from '../../shared/timeouts.ts';
import { eventually } from '../support/stack.ts';
import { begin, beginVisit, useDeployments } from './support.ts';

const deployment = useDeployments();
afterEach(() => vi.useRealTimers());

/** Moves the server's clock on, a second at a time, until the call has ended. Gives whether it did. */
async function endsWithin(seconds, call, eachSecond = () => {}) {
  for (let second = 0; second < seconds && !call.closed; second++) {
    eachSecond();
    await sleep(5);
    vi.advanceTimersByTime(scaled(1000));
  }
  return call.closed;
}

/** A request that has been admitted, and whose body lacks its end. */
async function unfinished({ world, startEdge, newKey }, method, path) {
  const headers = {
    'x-api-key': (await newKey()).secret,
    'content-type': 'application/json',
    connection: 'keep-alive',
  };
  const url = await startEdge();
  // The account is read for its quota once, so that only the key's read comes before the body.
  await fetch(`${url}/v1/whoami`, { headers: { 'x-api-key': headers['x-api-key'] } });
  const get = vi.spyOn(world.table, 'get');
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'Date'] });
  const call = begin(`${url}${path}`, { method, headers, body: '{"cmd":"true"', unfinished: true });
  await eventually(() => get.mock.settledResults[0]?.type === 'fulfilled');
  return call;
}

test('a JSON body that stalls is a 408, closes its connection, and wakes nothing', async () => {
  const rig = await deployment();
  const { id } = await rig.world.sandbox(rig.account);
  const call = await unfinished(rig, 'POST', `/v1/sandboxes/${id}/exec`);
  expect(await endsWithin(29, call)).toBe(false);
  vi.advanceTimersByTime(scaled(2000));
  await eventually(() => call.closed);
  expect([call.status, JSON.parse(call.text).data.message]).toEqual([408, expect.stringContaining('stopped arriving')]);
  vi.useRealTimers();
  expect((await getSandbox(rig.world.table, id)).status).toBe('paused');
});

test('a JSON body that drips for ever is a 408 too, and never reaches the host', async () => {
  const rig = await deployment();
  const call = await unfinished(rig, 'POST', `${rig.path}/exec`);
  const drip = () => call.status || call.outgoing.write(' ');
  expect(await endsWithin(110, call, drip)).toBe(false);
  await endsWithin(15, call, drip);
  await eventually(() => call.closed);
  expect([call.status, rig.host.open.size]).toEqual([408, 0]);
});

test('a stalled body does not hold the connection of a route that reads none, or of a refusal', async () => {
  const { url, path, newKey } = await deployment();
  const calls = [(await newKey()).secret, 'wrong'].map((key) => {
    const headers = { 'x-api-key': key, connection: 'keep-alive' };
    return begin(`${url}${path}/access-token`, { method: 'POST', headers, body: '{', unfinished: true });
  });
  await eventually(() => calls.every(({ closed }) => closed));
  expect(calls.map(({ status }) => status)).toEqual([200, 401]);
});

test("a preview's request is cut when its body stalls, and not while it flows", async () => {
  const { account, host, url, path } = await deployment();
  const { ingress_url_template } = await account.call('PATCH', path, { ingress_enabled: true });
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
  const call = beginVisit(url, ingress_url_template.replace('<port>', 80), {
    method: 'POST',
    body: '{',
    unfinished: true,
  });
  await eventually(() => host.open.size === 1);
  expect(await endsWithin(100, call, () => call.outgoing.write(' '))).toBe(false);
  await endsWithin(70, call);
  await eventually(() => call.closed && host.open.size === 0);
});
