import { afterAll, beforeAll, expect, test } from 'vitest';
import { Torpor } from '../../sdk/index.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { launch, TORPOR } from '../cli/support.ts';
import { eventually, handle, startStack } from '../support/stack.ts';
import { scanTable } from '../templates/support.ts';

const SECRET = 'hunter2';
let stack;
let source;
beforeAll(async () => {
  stack = await startStack();
  source = await stack.create({ envs: { TOKEN: SECRET }, egress: ['example.com'], bandwidth_quota_bytes: 5000 });
});
afterAll(() => stack?.remove());

test("copies made by the SDK, the CLI and a trigger are confined, get sealed values, and are in the source's trail", async () => {
  const { id: snapshot_id } = await source.call('POST', '/snapshots', {});
  const env = { ...process.env, TORPOR_URL: stack.url, TORPOR_API_KEY: stack.apiKey };
  const cli = async (...args) => (await launch([TORPOR, ...args], { env }).done).stdout;
  const bySdk = await new Torpor({ url: stack.url, apiKey: stack.apiKey }).sandboxes.create({ snapshot_id });
  const byCli = JSON.parse(await cli('create', '--from', snapshot_id, '--json'));
  const command = { cmd: 'sh', args: ['-c', 'echo $TOKEN $OWN | tr a-z A-Z'], env: { OWN: `${SECRET}!` } };
  await stack.api.call('POST', '/v1/triggers', { name: 't', fork: { snapshot_id }, command });
  const { id } = await stack.api.call('POST', '/v1/triggers/t/runs', {});
  const run = await eventually(async () => {
    const view = await stack.api.call('GET', `/v1/triggers/t/runs/${id}`);
    return view.ended_at && view;
  });
  expect(run).toMatchObject({ status: 'succeeded', stdout: 'HUNTER2 HUNTER2!\n' });
  expect(await handle(stack.api, bySdk.id).sh('echo $TOKEN')).toBe(SECRET);

  const trail = await cli('events', source.id, '--type', 'fork');
  for (const copy of [bySdk.id, byCli.id, run.sandbox_id]) {
    expect(await handle(stack.api, copy).view()).toMatchObject({
      egress: ['example.com'],
      bandwidth_quota_bytes: 5000,
    });
    expect(trail).toContain(`${copy} (create, from ${snapshot_id}`);
  }
  expect(JSON.stringify(await scanTable(stack.address('dynamodb'), stack.name))).not.toContain(SECRET);
});

test('sigterm_before_expiry signals a process before the limit destroys its sandbox', async () => {
  const script = 'trap "exit 7" TERM; touch /tmp/trapped; while :; do sleep 1; done';
  const { process_id } = await source.call('POST', '/processes', { cmd: 'sh', args: ['-c', script] });
  await source.sh('until [ -e /tmp/trapped ]; do sleep 0.1; done');
  const ageSeconds = Math.ceil((Date.now() - Date.parse((await source.view()).created_at)) / SECOND_MS);
  // The warning is then due in about 3 s.
  const destroy_after_seconds = Math.min(2 * (ageSeconds + 3), ageSeconds + 63);
  await source.call('PATCH', '', { destroy_after_seconds, sigterm_before_expiry: true });
  const ended = await eventually(async () => {
    const details = await source.call('GET', `/processes/${process_id}`);
    return details.leader_exited && details;
  });
  expect(ended.exit_code).toBe(7);
});
