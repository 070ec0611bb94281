// A trigger's item is keyed by its account and name, which makes the name unique and keeps hosts away from it.
import { shardOf } from '../../../shared/aws/shards.ts';
import type { Generational, Table } from '../../../shared/aws/table.ts';
import { idPattern } from '../../../shared/ids.ts';
import type { Secrets } from '../../../shared/secrets/secrets.ts';
import {
  hasClearValues,
  openVariables,
  type SealedValues,
  sealVariables,
  type Variables,
} from '../../../shared/secrets/variables.ts';
import { type AfterRun, type TriggerCommand, type TriggerFork, TriggerName } from '../../../shared/wire/triggers.ts';
import { accountPartition } from './accounts.ts';

/** An account's triggers share a partition, which is read whole to find one by id. */
export const TRIGGERS_PER_ACCOUNT_MAX = 100;
export const SCHEDULES_DUE = 'SCHEDULES';

export interface TriggerItem extends Generational {
  id: string;
  account_id: string;
  name: string;
  created_by: string;
  created_at: number;
  /** One of these two. `fork` and `command` are JSON, so that no key of a user's is an attribute name. */
  sandbox_id?: string;
  fork?: string;
  command: string;
  /** With this, the `env` in `command` has only the names. */
  sealed_env?: SealedValues;
  after: AfterRun;
  timeout_seconds: number;
  max_concurrent: number;
  enabled: boolean;
  every_seconds?: number;
  /** When its schedule next fires. */
  due_at?: number;
  due_pk?: string;
}

export const triggerPartition = (accountId: string): string => `${accountPartition(accountId)}#TRIGGERS`;

export type StoredCommand = Pick<TriggerItem, 'command' | 'sealed_env'>;

/** Only `openCommand` gives the values of its `env`. */
export const commandOf = ({ command }: StoredCommand): TriggerCommand => JSON.parse(command);
export const forkOf = ({ fork }: TriggerItem): TriggerFork | undefined => fork && JSON.parse(fork);

function variablesOf(stored: StoredCommand): Variables {
  return { envs: Object.entries(commandOf(stored).env ?? {}), sealed_envs: stored.sealed_env };
}

export const hasClearCommand = (stored: StoredCommand): boolean => hasClearValues(variablesOf(stored));

/** Takes a command as JSON, with its values in clear. */
export async function sealCommand(secrets: Secrets, triggerId: string, command: string): Promise<StoredCommand> {
  const { envs, sealed_envs } = await sealVariables(
    secrets,
    { purpose: 'trigger', id: triggerId },
    variablesOf({ command }),
  );
  if (!sealed_envs) return { command, sealed_env: undefined };
  return {
    command: JSON.stringify({ ...commandOf({ command }), env: Object.fromEntries(envs) }),
    sealed_env: sealed_envs,
  };
}

export async function openCommand(secrets: Secrets, trigger: TriggerItem): Promise<TriggerCommand> {
  const envs = await openVariables(secrets, { purpose: 'trigger', id: trigger.id }, variablesOf(trigger));
  return { ...commandOf(trigger), env: Object.fromEntries(envs) };
}

export function scheduledAt(trigger: TriggerItem, due_at: number | undefined): TriggerItem {
  return { ...trigger, due_at, due_pk: due_at === undefined ? undefined : shardOf(SCHEDULES_DUE, trigger.id) };
}

/** Gives `undefined` if the name is taken. */
export async function insertTrigger(table: Table, trigger: TriggerItem): Promise<TriggerItem | undefined> {
  // Generations start from the time, so that a late write to a deleted trigger cannot land on its successor.
  const item = { ...trigger, generation: trigger.created_at };
  const landed = ({ id }: TriggerItem): boolean => id === item.id;
  return (await table.put(item, { condition: 'attribute_not_exists(#pk)', landed })) ? item : undefined;
}

/** In order of name. */
export function triggersOf<T = TriggerItem>(table: Table, accountId: string, only?: string[]): Promise<T[]> {
  return table.collect<T>({ partition: triggerPartition(accountId), only });
}

/** By id or by name. */
export async function findTrigger(table: Table, accountId: string, ref: string): Promise<TriggerItem | undefined> {
  const named = (sk: string): Promise<TriggerItem | undefined> => table.get({ pk: triggerPartition(accountId), sk });
  if (!idPattern('trg').test(ref)) return TriggerName.safeParse(ref).success ? named(ref) : undefined;
  const all = await triggersOf<Pick<TriggerItem, 'id' | 'sk'>>(table, accountId, ['id', 'sk']);
  const name = all.find(({ id }) => id === ref)?.sk;
  const trigger = name ? await named(name) : undefined;
  return trigger?.id === ref ? trigger : undefined;
}

/** Gives `undefined` if it was deleted, even if another has its name now. */
export async function changeTrigger(
  table: Table,
  seen: TriggerItem,
  edit: (trigger: TriggerItem) => TriggerItem | undefined,
): Promise<TriggerItem | undefined> {
  const trigger = await table.change(seen, (newest) => (newest.id === seen.id ? edit(newest) : undefined));
  return trigger.id === seen.id ? trigger : undefined;
}

export async function deleteTrigger(table: Table, trigger: TriggerItem): Promise<void> {
  await table.delete(trigger, { condition: '#id = :id', values: { ':id': trigger.id } });
}
