import { timestamp } from '../../../../shared/time.ts';
import { Ok, PageQuery, pageOf } from '../../../../shared/wire/common.ts';
import {
  CreateTrigger,
  FireTrigger,
  ListRuns,
  PatchTrigger,
  RunView,
  TriggerView,
} from '../../../../shared/wire/triggers.ts';
import { fireTrigger, ownRun, runsOf } from '../../../control/events/runs.ts';
import { createTrigger, ownTrigger, patchTrigger } from '../../../control/events/triggers.ts';
import { paged } from '../../../control/paging.ts';
import { eventOf, type RunItem } from '../../../control/store/trigger-runs.ts';
import { commandOf, deleteTrigger, forkOf, type TriggerItem, triggersOf } from '../../../control/store/triggers.ts';
import type { AddRoute } from '../../http/context.ts';

const TRIGGERS = '/v1/triggers';
const TRIGGER = `${TRIGGERS}/:ref`;
const RUNS = `${TRIGGER}/runs`;

function triggerView(trigger: TriggerItem): TriggerView {
  const { id, name, sandbox_id, after, timeout_seconds, max_concurrent, every_seconds, enabled, created_by } = trigger;
  const { env, args, ...command } = commandOf(trigger);
  return {
    ...{ id, name, sandbox_id, fork: forkOf(trigger) },
    command: { ...command, args: args ?? undefined, env: env ? Object.keys(env) : undefined },
    ...{ after, timeout_seconds, max_concurrent, every_seconds, enabled, created_by },
    next_run_at: timestamp(trigger.due_at),
    created_at: timestamp(trigger.created_at),
  };
}

function runView(run: RunItem): RunView {
  const { id, trigger_id, source, event_id, sandbox_id, process_id, ended_at } = run;
  return {
    ...{ id, trigger_id, source, event_id, sandbox_id, process_id },
    status: process_id || run.outcome ? 'running' : 'queued',
    reason: run.waiting,
    ...(ended_at !== undefined && run.outcome),
    created_at: timestamp(run.created_at),
    started_at: timestamp(run.started_at),
    ended_at: timestamp(ended_at),
  };
}

export function triggerRoutes(add: AddRoute): void {
  add(
    {
      method: 'POST',
      path: TRIGGERS,
      summary: 'Create a trigger',
      once: 'resumable',
      body: CreateTrigger,
      data: TriggerView,
    },
    async ({ caller, body }) => triggerView(await createTrigger(caller, body)),
  );

  add(
    { method: 'GET', path: TRIGGERS, summary: 'List triggers, by name', query: PageQuery, data: pageOf(TriggerView) },
    async ({ caller, query }) => paged(await triggersOf(caller.table, caller.actor.account_id), query, triggerView),
  );

  add({ method: 'GET', path: TRIGGER, summary: 'Describe a trigger', data: TriggerView }, async ({ caller, param }) =>
    triggerView(await ownTrigger(caller, param('ref'))),
  );

  add(
    { method: 'PATCH', path: TRIGGER, summary: 'Change a trigger', body: PatchTrigger, data: TriggerView },
    async ({ caller, param, body }) =>
      triggerView(await patchTrigger(caller, await ownTrigger(caller, param('ref')), body)),
  );

  add({ method: 'DELETE', path: TRIGGER, summary: 'Delete a trigger', data: Ok }, async ({ caller, param }) => {
    await deleteTrigger(caller.table, await ownTrigger(caller, param('ref')));
    return { ok: true } as const;
  });

  add(
    {
      method: 'POST',
      path: RUNS,
      summary: 'Queue a run for an event',
      once: 'resumable',
      body: FireTrigger,
      data: RunView,
    },
    async ({ caller, param, body }) => {
      const { run, duplicate } = await fireTrigger(caller, await ownTrigger(caller, param('ref')), body);
      return { ...runView(run), duplicate: duplicate || undefined };
    },
  );

  add(
    { method: 'GET', path: RUNS, summary: 'List runs, newest first', query: ListRuns, data: pageOf(RunView) },
    async ({ caller, param, query }) => {
      const runs = await runsOf(caller, await ownTrigger(caller, param('ref')), query.before);
      return paged(runs, query, runView, (run) => !query.status || runView(run).status === query.status);
    },
  );

  add(
    { method: 'GET', path: `${RUNS}/:run_id`, summary: 'Describe a run, with its event', data: RunView },
    async ({ caller, param }) => {
      const run = await ownRun(caller, await ownTrigger(caller, param('ref')), param('run_id'));
      return { ...runView(run), event: await eventOf(caller.table, run) };
    },
  );
}
