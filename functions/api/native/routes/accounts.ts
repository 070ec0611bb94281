import { TorporError } from '../../../../shared/errors.ts';
import { idPattern } from '../../../../shared/ids.ts';
import { isEndingOrEnded } from '../../../../shared/lifecycle.ts';
import { timestamp } from '../../../../shared/time.ts';
import {
  AccountView,
  Balance,
  CreateAccount,
  CreateGrant,
  CreateKey,
  GrantView,
  Identity,
  KeysOf,
  KeyView,
  Secret,
  SetQuotas,
} from '../../../../shared/wire/accounts.ts';
import { PageQuery, pageOf } from '../../../../shared/wire/common.ts';
import { clearQuotaCache } from '../../../control/billing/quota-cache.ts';
import { refillRequests } from '../../../control/billing/request-rate.ts';
import { type Caller, isOperator, requireOperator } from '../../../control/caller.ts';
import { stableId, stableSecret } from '../../../control/idempotency/attempt.ts';
import { paged } from '../../../control/paging.ts';
import {
  type AccountItem,
  allAccounts,
  createAccount,
  createKey,
  getAccount,
  getKey,
  type KeyItem,
  keysOf,
  revokeKey,
  setQuotas,
} from '../../../control/store/accounts.ts';
import { addGrant, balanceOf, type Grant, grantsOf, isUnlimited } from '../../../control/store/credit.ts';
import { MICROCREDITS, toMicrocredits } from '../../../control/store/rates.ts';
import { totalOf, totalsOf } from '../../../control/store/totals.ts';
import type { AddRoute } from '../../http/context.ts';

function accountView({ id, name, created_at, concurrent_sandboxes, requests_per_minute }: AccountItem): AccountView {
  return { id, name, created_at: timestamp(created_at), quotas: { concurrent_sandboxes, requests_per_minute } };
}

function grantView({ id, microcredits, note, granted_by, created_at }: Grant): GrantView {
  return { id, credits: microcredits / MICROCREDITS, note, granted_by, created_at: timestamp(created_at) };
}

async function creditsOf({ table }: Caller, account: AccountItem): Promise<number | null> {
  return isUnlimited(account.id) ? null : (await balanceOf(table, account)) / MICROCREDITS;
}

async function existingAccount({ table }: Caller, id: string): Promise<AccountItem> {
  const account = /^acct-[0-9a-z]{1,26}$/.test(id) ? await getAccount(table, id) : undefined;
  if (!account) throw new TorporError('not_found', 'There is no such account.');
  return account;
}

function keyView({ id, account_id, name, operator, created_at, revoked_at }: KeyItem): KeyView {
  return { id, account_id, name, operator, created_at: timestamp(created_at), revoked_at: timestamp(revoked_at) };
}

function makeKey(caller: Caller, fields: Parameters<typeof createKey>[1]): ReturnType<typeof createKey> {
  return createKey(caller.table, fields, stableId(caller), stableSecret(caller));
}

/** The account that a call is about: the caller's own, or any that an operator names. */
export async function chosenAccount(caller: Caller, id: string | undefined): Promise<string> {
  if (id === undefined || id === caller.actor.account_id) return caller.actor.account_id;
  requireOperator(caller, 'Naming another account');
  return (await existingAccount(caller, id)).id;
}

function termsRoutes(add: AddRoute): void {
  const account = { path: '/v1/accounts/:id', access: 'operator' } as const;
  add(
    { ...account, method: 'GET', summary: 'Get an account with its balance', data: AccountView.extend(Balance.shape) },
    async ({ caller, param }) => {
      const item = await existingAccount(caller, param('id'));
      return { ...accountView(item), credits: await creditsOf(caller, item) };
    },
  );
  add(
    {
      ...account,
      method: 'PATCH',
      path: `${account.path}/quotas`,
      summary: 'Set quotas',
      body: SetQuotas,
      data: AccountView,
    },
    async ({ caller, param, body }) => {
      const item = await setQuotas(caller.table, await existingAccount(caller, param('id')), body);
      clearQuotaCache(caller.table);
      if (body.requests_per_minute !== undefined) await refillRequests(caller.table, item.id);
      return accountView(item);
    },
  );

  const grants = { ...account, path: `${account.path}/grants` };
  add(
    { ...grants, method: 'POST', summary: 'Grant credits', once: 'resumable', body: CreateGrant, data: GrantView },
    async ({ caller, param, body }) => {
      const { id } = await existingAccount(caller, param('id'));
      if (isUnlimited(id))
        throw new TorporError('conflict', "The operator's account is unlimited, and takes no grants.");
      const fields = { microcredits: toMicrocredits(body.credits), note: body.note, granted_by: caller.actor.id };
      return grantView(await addGrant(caller.table, id, fields, stableId(caller, 'grant')));
    },
  );
  add(
    { ...grants, method: 'GET', summary: 'List grants', query: PageQuery, data: pageOf(GrantView) },
    async ({ caller, param, query }) =>
      paged(await grantsOf(caller.table, (await existingAccount(caller, param('id'))).id), query, grantView),
  );
}

export function accountRoutes(add: AddRoute): void {
  add({ method: 'GET', path: '/v1/whoami', summary: 'Describe the caller', data: Identity }, async ({ caller }) => {
    const { table, actor } = caller;
    const [totals, account] = await Promise.all([
      totalsOf(table, actor.account_id),
      existingAccount(caller, actor.account_id),
    ]);
    const { running, paused } = totals.statuses;
    const other = totalOf(totals, (status) => !isEndingOrEnded(status)) - running - paused;
    const stats = { running, paused, other, total: totalOf(totals) };
    const terms = { credits: await creditsOf(caller, account), quotas: accountView(account).quotas };
    return { user_id: actor.account_id, key_id: actor.id, operator: isOperator(caller), stats, ...terms };
  });

  const accounts = { path: '/v1/accounts', access: 'operator' } as const;
  add(
    {
      ...accounts,
      method: 'POST',
      summary: 'Create an account with its first key',
      once: 'resumable',
      body: CreateAccount,
      data: AccountView.extend(Secret.shape),
    },
    async ({ caller, body }) => {
      const account = await createAccount(caller.table, body.name, stableId(caller, 'acct'));
      const { secret } = await makeKey(caller, { account_id: account.id, name: 'first', operator: false });
      return { ...accountView(account), api_key: secret };
    },
  );
  add(
    { ...accounts, method: 'GET', summary: 'List accounts', query: PageQuery, data: pageOf(AccountView) },
    ({ caller, query }) => paged(allAccounts(caller.table), query, accountView),
  );
  termsRoutes(add);

  add(
    {
      method: 'POST',
      path: '/v1/keys',
      summary: 'Create a key',
      once: 'resumable',
      body: CreateKey,
      data: KeyView.extend(Secret.shape),
    },
    async ({ caller, body }) => {
      if (body.operator) requireOperator(caller, 'Making an operator key');
      const { item, secret } = await makeKey(caller, {
        account_id: await chosenAccount(caller, body.account_id),
        name: body.name ?? 'unnamed',
        operator: body.operator ?? false,
      });
      return { ...keyView(item), api_key: secret };
    },
  );
  add(
    {
      method: 'GET',
      path: '/v1/keys',
      summary: 'List keys',
      query: PageQuery.extend(KeysOf.shape),
      data: pageOf(KeyView),
    },
    async ({ caller, query }) =>
      paged(keysOf(caller.table, await chosenAccount(caller, query.account_id)), query, keyView),
  );
  add({ method: 'DELETE', path: '/v1/keys/:id', summary: 'Revoke a key', data: KeyView }, async ({ caller, param }) => {
    const key = idPattern('key').test(param('id')) ? await getKey(caller.table, param('id')) : undefined;
    if (!key || (key.account_id !== caller.actor.account_id && !isOperator(caller))) {
      throw new TorporError('not_found', 'There is no such key.');
    }
    if (key.operator) requireOperator(caller, 'Revoking an operator key');
    return keyView(await revokeKey(caller.table, key));
  });
}
