import { invalid, TorporError } from '../../../shared/errors.ts';
import { isEndingOrEnded } from '../../../shared/lifecycle.ts';
import { KIB, SECOND_MS } from '../../../shared/units.ts';
import { type CreateTrigger, type PatchTrigger, TriggerCommand } from '../../../shared/wire/triggers.ts';
import type { Caller } from '../caller.ts';
import { madeEarlier, stableId } from '../idempotency/attempt.ts';
import { connectivityOf } from '../network/fields.ts';
import { ownCheckpoint } from '../sandboxes/checkpoints.ts';
import { ownSandbox, wrongState } from '../sandboxes/lookup.ts';
import { mergeLabels } from '../sandboxes/settings.ts';
import {
  changeTrigger,
  findTrigger,
  insertTrigger,
  type StoredCommand,
  scheduledAt,
  sealCommand,
  TRIGGERS_PER_ACCOUNT_MAX,
  type TriggerItem,
  triggerPartition,
  triggersOf,
} from '../store/triggers.ts';
import { forkLabels, gated } from './trigger-command.ts';

const DEFAULTS = { timeout_seconds: 900, enabled: true };
const WAKE_DEFAULTS = { after: 'pause', max_concurrent: 1 } as const;
const FORK_DEFAULTS = { after: 'destroy', max_concurrent: 10 } as const;
/** Of `command` and of `fork`. An account's triggers are read together. */
const JSON_MAX_BYTES = 32 * KIB;

const noSuchTrigger = (): TorporError => new TorporError('not_found', 'There is no such trigger.');

export async function ownTrigger({ table, actor }: Caller, ref: string): Promise<TriggerItem> {
  const trigger = await findTrigger(table, actor.account_id, ref);
  if (!trigger) throw noSuchTrigger();
  return trigger;
}

function asJson(field: string, value: object): string {
  const json = JSON.stringify(value);
  if (Buffer.byteLength(json) > JSON_MAX_BYTES) throw invalid(field, `must be at most ${JSON_MAX_BYTES} bytes as JSON`);
  return json;
}

/** Refuses now what every run would fail on. */
async function checkRunnable(caller: Caller, { sandbox_id, fork, command }: PatchTrigger): Promise<void> {
  const sample = command && gated(command, { id: '', trigger_name: '', event_id: '', source: 'api' }, 0);
  if (sample && !TriggerCommand.safeParse(sample).success) {
    throw invalid('command', 'must leave room for the 4 variables and 5 arguments that a run adds');
  }
  if (sandbox_id !== undefined) {
    const sandbox = await ownSandbox(caller, sandbox_id);
    if (isEndingOrEnded(sandbox.status)) throw wrongState(sandbox, 'give it a trigger');
  }
  if (fork) {
    await ownCheckpoint(caller, fork.snapshot_id);
    await connectivityOf(caller, fork);
    mergeLabels([], { ...fork.labels, ...forkLabels('', '') });
  }
}

type Changes = Omit<PatchTrigger, 'command'> & Partial<StoredCommand>;

async function changesOf({ secrets }: Caller, id: string, { command, ...others }: PatchTrigger): Promise<Changes> {
  return { ...others, ...(command && (await sealCommand(secrets, id, asJson('command', command)))) };
}

function withChanges(trigger: TriggerItem, { fork, every_seconds, ...plain }: Changes): TriggerItem {
  const changed: TriggerItem = {
    ...trigger,
    ...plain,
    ...(fork && { fork: asJson('fork', fork) }),
    ...(every_seconds !== undefined && { every_seconds: every_seconds ?? undefined }),
  };
  if (!changed.enabled || !changed.every_seconds) return scheduledAt(changed, undefined);
  const keptDueAt = changed.every_seconds === trigger.every_seconds ? trigger.due_at : undefined;
  return scheduledAt(changed, keptDueAt ?? Date.now() + changed.every_seconds * SECOND_MS);
}

export async function createTrigger(caller: Caller, { name, ...request }: CreateTrigger): Promise<TriggerItem> {
  const { table, actor } = caller;
  const id = stableId(caller, 'trg');
  const made = await madeEarlier(caller, () => findTrigger(table, actor.account_id, id));
  if (made) return made;
  await checkRunnable(caller, request);
  if ((await triggersOf(table, actor.account_id, ['sk'])).length >= TRIGGERS_PER_ACCOUNT_MAX) {
    throw new TorporError('conflict', `An account may have ${TRIGGERS_PER_ACCOUNT_MAX} triggers. Delete one first.`);
  }
  const blank: TriggerItem = {
    ...{ pk: triggerPartition(actor.account_id), sk: name, generation: 0, id, name, command: '' },
    ...{ account_id: actor.account_id, created_by: actor.id, created_at: Date.now() },
    ...DEFAULTS,
    ...(request.fork ? FORK_DEFAULTS : WAKE_DEFAULTS),
  };
  const trigger = await insertTrigger(table, withChanges(blank, await changesOf(caller, id, request)));
  if (!trigger) throw new TorporError('conflict', `You already have a trigger named "${name}".`, { name: 'is taken' });
  return trigger;
}

export async function patchTrigger(caller: Caller, seen: TriggerItem, request: PatchTrigger): Promise<TriggerItem> {
  if (seen.fork && request.sandbox_id !== undefined) throw invalid('sandbox_id', 'is not for a trigger that forks');
  if (!seen.fork && request.fork) throw invalid('fork', 'is not for a trigger that wakes a sandbox');
  await checkRunnable(caller, request);
  const changes = await changesOf(caller, seen.id, request);
  const trigger = await changeTrigger(caller.table, seen, (newest) => withChanges(newest, changes));
  if (!trigger) throw noSuchTrigger();
  return trigger;
}
