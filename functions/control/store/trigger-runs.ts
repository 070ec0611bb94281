// A run's key is made from its trigger and its event's id, so of all deliveries of one event only one can store it.

import { createHash } from 'node:crypto';
import { acquire, Lease, type LeaseFormat } from '../../../shared/aws/lease.ts';
import { shardOf } from '../../../shared/aws/shards.ts';
import type { Generational, Key, Table } from '../../../shared/aws/table.ts';
import { integerSetting } from '../../../shared/config.ts';
import { idPattern, newId } from '../../../shared/ids.ts';
import { timestamp } from '../../../shared/time.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { DAY_MS, SECOND_MS } from '../../../shared/units.ts';
import type { EventSource, RunView } from '../../../shared/wire/triggers.ts';
import { accountPartition } from './accounts.ts';
import type { TriggerItem } from './triggers.ts';

export const RUNS_DUE = 'RUNS';
/** The partition of `by_due` for runs, their events and lanes, and deliveries, by when they are to be deleted. */
export const EXPIRY_DUE = 'EXPIRY';
/** A worker holds a run this long at a time, and one that nobody holds is queued again after at least this long. */
export const RUN_LEASE_MS = scaled(30 * SECOND_MS);

const RETENTION_DAYS = 14;
/** No run lasts this long, so its event and its lane are there to its end. */
const RETENTION_MIN_DAYS = 3;

export type Outcome = Pick<RunView, 'reason' | 'exit_code' | 'signal' | 'timed_out' | 'stdout' | 'stderr'> & {
  status: 'succeeded' | 'failed' | 'skipped';
};

export interface RunItem extends Generational, Pick<TriggerItem, 'after' | 'timeout_seconds' | 'max_concurrent'> {
  id: string;
  account_id: string;
  trigger_id: string;
  trigger_name: string;
  source: EventSource;
  event_id: string;
  /** The event has an item of its own, so that a run's many writes stay small. */
  event_sk: string;
  created_at: number;
  /** What its concurrency is limited by: the sandbox that it wakes, or the trigger that it forks for. */
  lane: string;

  // How far it has come, in the order in which these are set.
  seated?: boolean;
  /** A fork's is stored before the fork exists. */
  sandbox_id?: string;
  /** It found its sandbox asleep. */
  woke?: boolean;
  /** A process may have been started that is not recorded here. */
  attempted?: boolean;
  process_id?: string;
  started_at?: number;
  released?: boolean;
  /** Its time is up, and the command is being killed. */
  overdue?: boolean;
  outcome?: Outcome;
  /** Its sandbox has been dealt with, and its seat is free. */
  left?: boolean;
  ended_at?: number;

  /** Why it waits, and how many errors in a row it has met. */
  waiting?: string;
  troubles: number;
  /** A worker holds it until `due_at`. */
  lease_id?: string;
  due_at: number;
}

export interface Arrival {
  source: EventSource;
  event_id: string;
  event: string;
}

function retentionMs(): number {
  return Math.max(integerSetting('TORPOR_EVENT_RETENTION_DAYS', RETENTION_DAYS), RETENTION_MIN_DAYS) * DAY_MS;
}

/** The keys under which an item is deleted once it has been kept long enough after `from`. */
export function expiring(id: string, from: number): { due_pk: string; due_at: number } {
  return { due_pk: shardOf(EXPIRY_DUE, id), due_at: from + retentionMs() };
}

const runKey = (accountId: string, id: string): Key => ({
  pk: `${accountPartition(accountId)}#RUN#${id}`,
  sk: 'RUN',
});
export const runsPartition = (accountId: string, triggerId: string): string =>
  `${accountPartition(accountId)}#RUNS#${triggerId}`;
export const waitingPartition = ({ account_id, lane }: RunItem): string =>
  `${accountPartition(account_id)}#WAITING#${lane}`;

export const isWaiting = ({ seated, ended_at }: RunItem): boolean => !seated && ended_at === undefined;
export const isFork = ({ lane, trigger_id }: RunItem): boolean => lane === trigger_id;

function withRunKeys(run: RunItem): RunItem {
  const keys = {
    parent_pk: runsPartition(run.account_id, run.trigger_id),
    parent_sk: `${timestamp(run.created_at)}#${run.id}`,
    active_pk: isWaiting(run) ? waitingPartition(run) : undefined,
    ...(run.ended_at === undefined ? { due_pk: shardOf(RUNS_DUE, run.id) } : expiring(run.id, run.created_at)),
  };
  return { ...run, ...keys };
}

const RUN_LEASE: LeaseFormat<RunItem> = {
  holder: 'lease_id',
  expiresAt: 'due_at',
  durationMs: RUN_LEASE_MS,
  withKeys: withRunKeys,
};

export type RunLease = Lease<RunItem>;

/** Whether the run is unfinished and no worker has its lease. */
export function isFree({ ended_at, lease_id, due_at }: RunItem, now: number): boolean {
  return ended_at === undefined && (lease_id === undefined || due_at <= now);
}

/** Takes the lease on a run that has its seat, and keeps renewing it. */
export async function acquireRun(table: Table, seen: RunItem, now: number): Promise<RunLease | undefined> {
  const run = await acquire(table, RUN_LEASE, seen, (newest) => isFree(newest, now), { seated: true });
  return run && new Lease(table, RUN_LEASE, run).keepRenewing();
}

export async function getRun(table: Table, accountId: string, id: string): Promise<RunItem | undefined> {
  return idPattern('run').test(id) ? table.get<RunItem>(runKey(accountId, id)) : undefined;
}

export async function eventOf(table: Table, { pk, event_sk }: RunItem): Promise<string | undefined> {
  return (await table.get<{ event: string }>({ pk, sk: event_sk }))?.event;
}

export function changeRun(
  table: Table,
  seen: RunItem,
  decide: (run: RunItem) => Partial<RunItem> | undefined,
): Promise<RunItem> {
  return table.change(seen, (newest) => {
    const fields = decide(newest);
    return fields && withRunKeys({ ...newest, ...fields });
  });
}

/** Stores the run for an event, unless it has one. The event goes first: one without a run only waits to expire. */
export async function recordArrival(
  table: Table,
  trigger: TriggerItem,
  { source, event_id, event }: Arrival,
): Promise<{ run: RunItem; duplicate: boolean }> {
  const id = `run-${createHash('sha256').update(`${trigger.id} ${event_id}`).digest('hex').slice(0, 26)}`;
  const { account_id, sandbox_id, after, timeout_seconds, max_concurrent } = trigger;
  const key = runKey(account_id, id);
  const known = await table.get<RunItem>(key);
  if (known) return { run: known, duplicate: true };

  const now = Date.now();
  const event_sk = `EVENT#${newId()}`;
  await table.put({ pk: key.pk, sk: event_sk, event, ...expiring(id, now) });
  const run: RunItem = {
    ...key,
    ...{ id, account_id, trigger_id: trigger.id, trigger_name: trigger.name, source, event_id, event_sk },
    ...{ sandbox_id, after, timeout_seconds, max_concurrent, lane: sandbox_id ?? trigger.id },
    ...{ generation: 0, troubles: 0, created_at: now, due_at: now + RUN_LEASE_MS },
    ...(!trigger.enabled && { ended_at: now, outcome: { status: 'skipped', reason: 'The trigger is disabled.' } }),
  };
  const stored = await table.advance(withRunKeys(run));
  return stored ? { run: stored, duplicate: false } : recordArrival(table, trigger, { source, event_id, event });
}
