import type { Key, Table } from '../aws/table.ts';
import { isEndingOrEnded } from '../lifecycle.ts';
import { ABANDONED_AFTER_MS } from '../limits.ts';
import { releaseDisks } from './disks.ts';
import { type SandboxItem, sandboxKey } from './sandbox-item.ts';

/** Makes a name or an address unique. It is written before its sandbox, and counts only while that one lives. */
interface Claim extends Key {
  sandbox_id: string;
  at: number;
}

export function nameKey(accountId: string, name: string): Key {
  return { pk: `NAME#${accountId}#${name}`, sk: 'CLAIM' };
}

export function addressKey(ip: string): Key {
  return { pk: `ADDRESS#${ip}`, sk: 'CLAIM' };
}

/** Claims `key` for a sandbox with one write, if nobody has it or `holder` has. */
export function claimIfFree(table: Table, key: Key, sandboxId: string, holder: string = sandboxId): Promise<boolean> {
  return table.put<Claim>(
    { ...key, sandbox_id: sandboxId, at: Date.now() },
    { condition: 'attribute_not_exists(#pk) OR #sandbox_id = :holder', values: { ':holder': holder } },
  );
}

/** Claims `key` for a sandbox. Gives `false` if a living sandbox, or one still being made, has it. */
export async function claim(table: Table, key: Key, sandboxId: string): Promise<boolean> {
  const takeFrom = (holder: string): Promise<boolean> => claimIfFree(table, key, sandboxId, holder);
  if (await takeFrom(sandboxId)) return true;

  const rival = await table.get<Claim>(key);
  if (!rival) return takeFrom(sandboxId);
  const holder = await table.get<SandboxItem>(sandboxKey(rival.sandbox_id));
  const lapsed = holder ? isEndingOrEnded(holder.status) : Date.now() - rival.at > ABANDONED_AFTER_MS;
  return lapsed && takeFrom(rival.sandbox_id);
}

export async function claimant(table: Table, key: Key): Promise<string | undefined> {
  return (await table.get<Claim>(key))?.sandbox_id;
}

export async function releaseClaim(table: Table, key: Key, sandboxId: string): Promise<void> {
  await table.delete(key, { condition: '#sandbox_id = :id', values: { ':id': sandboxId } });
}

export async function releaseClaims(table: Table, { id, account_id, name, ip, mounts }: SandboxItem): Promise<void> {
  await releaseDisks(table, { id, mounts });
  await Promise.all([nameKey(account_id, name), addressKey(ip)].map((key) => releaseClaim(table, key, id)));
}
