import { OPERATOR_ACCOUNT_ID } from '../../functions/control/store/accounts.ts';
import { ensureFork } from '../../functions/workers/triggers/target.ts';

export const TRIGGER_ID = 'trg-test';

/** Makes a fork as the worker of a trigger's run does, and gives its view. */
export async function forkAsTrigger(world, fork) {
  const run = { id: 'run-test', trigger_name: 'test', after: 'keep', sandbox_id: undefined };
  const key = { id: TRIGGER_ID, account_id: OPERATOR_ACCOUNT_ID, operator: false };
  const { table, queues, secrets } = world;
  const caller = { table, queues, secrets, actor: key, requestId: 'req-test', signal: new AbortController().signal };
  await ensureFork(caller, { item: run, renew: async (fields) => Object.assign(run, fields) }, fork);
  return world.call('GET', `/v1/sandboxes/${run.sandbox_id}`);
}
