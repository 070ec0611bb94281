// What a sandbox adds to its account's totals, and its keys in the index of sandboxes that those totals do not describe yet.

import { shardOf } from '../aws/shards.ts';
import type { STANDING_ATTRIBUTES } from '../aws/table-schema.ts';
import { isFinal } from '../lifecycle.ts';
import type { SandboxItem, Standing } from './sandbox-item.ts';

export type StandingEntry = Pick<SandboxItem, (typeof STANDING_ATTRIBUTES)[number]>;

export const UNSETTLED = 'UNSETTLED';
const TIME_DIGITS = 15;

export const timeKey = (at: number): string => `${Math.max(0, at)}`.padStart(TIME_DIGITS, '0');

export function standingOf({ status, traffic }: Pick<SandboxItem, 'status' | 'traffic'>): Standing {
  const bytes = isFinal(status) ? undefined : traffic;
  return { status, egress_bytes: bytes?.used_bytes ?? 0, ingress_bytes: bytes?.ingress_bytes ?? 0 };
}

export function isCounted(item: StandingEntry): boolean {
  return Object.entries(standingOf(item)).every(([name, value]) => item.counted?.[name as keyof Standing] === value);
}

/** A sandbox's keys in `by_standing`. Template builders count for nothing. */
export function standingKeys(item: SandboxItem): { standing_pk?: string; standing_sk?: string } {
  const { id, account_id, destroyed_at } = item;
  if (!item.builds && (item.owner || !isCounted(item))) {
    return { standing_pk: shardOf(UNSETTLED, account_id), standing_sk: `${account_id}#${id}` };
  }
  return item.builds || destroyed_at === undefined
    ? { standing_pk: undefined, standing_sk: undefined }
    : { standing_pk: `ENDED#${account_id}`, standing_sk: timeKey(destroyed_at) };
}
