import { Ok, PageQuery, pageOf } from '../../../../shared/wire/common.ts';
import {
  CreateTrigger,
  FireTrigger,
  ListRuns,
  PatchTrigger,
  RunView,
  TriggerView,
} from '../../../../shared/wire/triggers.ts';
import { fireTrigger, ownRun, runsOf, runView } from '../../../control/events/runs.ts';
import { createTrigger, ownTrigger, patchTrigger, triggerView } from '../../../control/events/triggers.ts';
import { paged } from '../../../control/paging.ts';
import { eventOf } from '../../../control/store/trigger-runs.ts';
import { deleteTrigger, triggersOf } from '../../../control/store/triggers.ts';
import type { AddRoute } from '../../http/context.ts';

const TRIGGERS = '/v1/triggers';
const TRIGGER = `${TRIGGERS}/:ref`;
const RUNS = `${TRIGGER}/runs`;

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
    async ({ caller, param, body }) => fireTrigger(caller, await ownTrigger(caller, param('ref')), body),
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
