import { TorporError } from '../../../shared/errors.ts';
import { timestamp } from '../../../shared/time.ts';
import type { FireTrigger, RunView } from '../../../shared/wire/triggers.ts';
import type { Caller } from '../caller.ts';
import { stableId } from '../idempotency/attempt.ts';
import { getRun, type RunItem, runsPartition } from '../store/trigger-runs.ts';
import type { TriggerItem } from '../store/triggers.ts';
import { accept } from './accept.ts';
import { identify } from './identify.ts';
import { LISTED_MAX } from './listing.ts';

export function runView(run: RunItem): RunView {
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

export async function ownRun({ table }: Caller, trigger: TriggerItem, id: string): Promise<RunItem> {
  const run = await getRun(table, trigger.account_id, id);
  if (run?.trigger_id !== trigger.id) throw new TorporError('not_found', 'There is no such run.');
  return run;
}

/** Newest first, from an index that may lag. */
export function runsOf({ table }: Caller, { account_id, id }: TriggerItem, before?: string): Promise<RunItem[]> {
  const older = before && { range: '#parent_sk < :before', values: { ':before': timestamp(Date.parse(before)) } };
  const partition = runsPartition(account_id, id);
  return table.collect<RunItem>({ index: 'by_parent', partition, descending: true, ...older }, LISTED_MAX);
}

export async function fireTrigger(caller: Caller, trigger: TriggerItem, request: FireTrigger): Promise<RunView> {
  const event = typeof request.event === 'string' ? request.event : (JSON.stringify(request.event) ?? '');
  const fresh = { source: 'api', event_id: stableId(caller, 'evt') } as const;
  const { source, event_id } = identify(event, fresh) ?? fresh;
  const { run, duplicate } = await accept(caller, trigger, { source, event_id: request.event_id ?? event_id, event });
  return { ...runView(run), duplicate: duplicate || undefined };
}
