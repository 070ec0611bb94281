// What every request or start would otherwise read: an account's quotas, and the rate cards that the whole fleet
// shares. Each API process keeps them for a moment. Nothing is ever charged from these copies.
import assert from 'node:assert';
import type { Table } from '../../../shared/aws/table.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { type AccountItem, getAccount } from '../store/accounts.ts';
import { type RateCard, rateCards } from '../store/rates.ts';

/** A change made through another process is in force here within this time. */
const KEPT_MS = 5 * SECOND_MS;

interface Terms {
  expiresAt: number;
  accounts: Map<string, AccountItem>;
  cards?: RateCard[];
}

const kept = new WeakMap<Table, Terms>();

function termsOf(table: Table): Terms {
  const terms = kept.get(table);
  if (terms && terms.expiresAt > Date.now()) return terms;
  const fresh = { expiresAt: Date.now() + KEPT_MS, accounts: new Map() };
  kept.set(table, fresh);
  return fresh;
}

export async function recentAccount(table: Table, id: string): Promise<AccountItem> {
  const { accounts } = termsOf(table);
  const account = accounts.get(id) ?? (await getAccount(table, id));
  assert(account, `A key belongs to ${id}, which is no account.`);
  accounts.set(id, account);
  return account;
}

export async function recentCards(table: Table): Promise<RateCard[]> {
  const terms = termsOf(table);
  terms.cards ??= await rateCards(table);
  return terms.cards;
}

/** Call it after changing quotas or rates. */
export function forgetTerms(table: Table): void {
  kept.delete(table);
}
