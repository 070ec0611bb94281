import { randomUUID } from 'node:crypto';
import { afterAll, beforeAll } from 'vitest';
import { createApp } from '../../functions/api/app.ts';
import { createAccount, createKey, OPERATOR_ACCOUNT_ID } from '../../functions/control/store/accounts.ts';
import { Queues } from '../../shared/aws/queues.ts';
import { Table } from '../../shared/aws/table.ts';
import { ensureTable } from '../../shared/aws/table-schema.ts';
import { SHAPES } from '../../shared/catalog.ts';
import { newId } from '../../shared/ids.ts';
import { recordRun } from '../../shared/store/ledger.ts';
import { applyEdit } from '../../shared/store/sandbox-edit.ts';
import { sandboxKey } from '../../shared/store/sandbox-item.ts';
import { getSandbox, insertSandbox } from '../../shared/store/sandboxes.ts';
import { newTicketKeys, signingKey } from '../../shared/tickets.ts';
import { newSecrets } from '../support/secrets.ts';
import { startService } from '../support/services.ts';
import { storedEdit } from '../support/stored-edit.ts';

/** Midnight, UTC, in the past of any machine that runs this. */
export const T0 = Date.UTC(2025, 0, 1);
export const iso = (at) => new Date(at).toISOString();
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** The real table, with `around(kind, call)` between the caller and each read or write. */
export function tampered(table, around) {
  const wrapper = {
    get: (...args) => around('read', () => table.get(...args)),
    async *query(query) {
      yield* await around('read', () => table.collect(query), query);
    },
    collect: (query, limit) => around('read', () => table.collect(query, limit), query),
    advance: Table.prototype.advance,
    change: Table.prototype.change,
  };
  for (const name of ['put', 'update', 'delete'])
    wrapper[name] = (...args) => around('write', () => table[name](...args));
  return wrapper;
}

/** Runs `work` on a table where nothing happens after its first `writes` writes. Gives whether it died of that. */
export async function dieAfter(table, writes, work) {
  let died = false;
  const landing = [];
  const dying = tampered(table, async (kind, call) => {
    died ||= kind === 'write' && writes-- === 0;
    if (died) throw new Error('The process died.');
    return landing[landing.push(call()) - 1];
  });
  await work(dying).catch((error) => {
    if (!died) throw error;
  });
  await Promise.all(landing);
  return died;
}

/** A table on which every call after the first `calls` waits for `release`. */
export function stallingAfter(table, calls) {
  const state = {};
  const released = new Promise((resolve) => {
    state.release = resolve;
  });
  const inFlight = [];
  let stall;
  state.stalled = new Promise((resolve) => {
    stall = resolve;
  }).then(() => Promise.all(inFlight));
  state.table = tampered(table, async (_kind, call) => {
    if (calls-- > 0) return inFlight[inFlight.push(call()) - 1];
    stall();
    await released;
    return call();
  });
  return state;
}

/** Real services for a test file. Each `world()` is an empty table with the API on it, and no host. */
export function useWorlds() {
  let dynamodb;
  let sqs;
  beforeAll(async () => {
    [dynamodb, sqs] = await Promise.all([startService('dynamodb'), startService('sqs')]);
  });
  afterAll(() => Promise.all([dynamodb?.stop(), sqs?.stop()]));

  return async function world() {
    const name = `t${randomUUID()}`;
    await ensureTable(dynamodb.address, name);
    const table = new Table(dynamodb.address, name);
    const queues = new Queues(sqs.address);
    const services = {
      table,
      queues,
      secrets: newSecrets(),
      region: 'us-east-1',
      ticketKey: signingKey(newTicketKeys().privateKey),
    };
    let app;
    let queueUrl;

    const client = (secret) => {
      const send = (method, path, body) => {
        app ??= createApp(services);
        const headers = { 'X-Api-Key': secret, 'Content-Type': 'application/json' };
        return app.request(path, { method, headers, body: body && JSON.stringify(body) });
      };
      const answer = async (...args) => {
        const response = await send(...args);
        return { status: response.status, data: (await response.json()).data };
      };
      const call = async (...args) => {
        const { status, data } = await answer(...args);
        if (status >= 300) throw new Error(`${args[1]} answered ${status}: ${data.message}`);
        return data;
      };
      const usage = (query = {}) => call('GET', `/v1/usage?${new URLSearchParams(query)}`);
      return { send, answer, call, usage };
    };
    const join = async (id, operator) => {
      const item = await createAccount(table, 'test', id);
      const key = await createKey(table, { account_id: item.id, name: 'test', operator });
      return { id: item.id, item, key: key.item, ...client(key.secret) };
    };

    /** Stores an edit as a host would, and leaves its follow-ups on the item. */
    const edit = async (id, change, now) =>
      table.change(await getSandbox(table, id), (item) => applyEdit(item, storedEdit(item, change), now));

    const world = {
      table,
      queues,
      services,
      client,
      edit,
      account: () => join(undefined, false),
      operator: () => join(OPERATOR_ACCOUNT_ID, true),
      /** A paused sandbox that has never run. */
      sandbox(account, { shape = 's-1vcpu-1gb', id = newId('sb'), ...fields } = {}) {
        const { vcpu, mem_mib, cpu_quota_pct } = SHAPES.find((known) => known.id === shape);
        return insertSandbox(table, {
          ...sandboxKey(id),
          ...{ id, account_id: account.id, name: id, ip: '10.0.0.1', lineage: id, rootfs: 'devbox:1' },
          ...{ shape, vcpu, mem_mib, cpu_quota_pct, disk_mib: 10240, auto_resume: true },
          ...{ envs: [], labels: [], shared: [], held: [], checkpoints_wanted: [], follow_ups: [] },
          ...{ generation: 0, owner_epoch: 0, runs: 0, status: 'paused', created_at: T0, updated_at: T0 },
          ordered: { actor: account.key.id, cause: 'create' },
          ...fields,
        });
      },
      async start({ id }, at, host_id = 'host-1') {
        queueUrl ??= await queues.ensure(name);
        const owner = { host_id, url: 'http://127.0.0.1:1', queue_url: queueUrl, reservation_id: newId() };
        await edit(id, { status: 'resuming', owner }, at);
        return edit(id, { status: 'running', meter: { started_at: at } }, at);
      },
      async stop({ id }, at) {
        await edit(id, { status: 'pausing', meter: { stopped_at: at } }, at);
        return edit(id, { status: 'paused', owner: undefined }, at);
      },
      /** Enters a finished run directly. */
      ran: (item, number, from, to) => recordRun(table, item, { number, started_at: from, ended_at: to }),
    };
    return world;
  };
}
