import { TorporError } from '../../../shared/errors.ts';
import { timestamp } from '../../../shared/time.ts';
import type { FireTrigger } from '../../../shared/wire/triggers.ts';
import type { Caller } from '../caller.ts';
import { stableId } from '../idempotency/attempt.ts';
import { LISTED_MAX } from '../paging.ts';
import { getRun, type RunItem, runsPartition } from '../store/trigger-runs.ts';
import type { TriggerItem } from '../store/triggers.ts';
import { accept } from './accept.ts';
import { identify } from './identify.ts';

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

export function fireTrigger(caller: Caller, trigger: TriggerItem, request: FireTrigger): ReturnType<typeof accept> {
  const event = typeof request.event === 'string' ? request.event : (JSON.stringify(request.event) ?? '');
  const fresh = { source: 'api', event_id: stableId(caller, 'evt') } as const;
  const { source, event_id } = identify(event, fresh) ?? fresh;
  return accept(caller, trigger, { source, event_id: request.event_id ?? event_id, event });
}
