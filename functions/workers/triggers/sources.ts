// A message's queue decides which trigger it fires. Its content never does, so a sender cannot fire another account's.
import { listIn } from '../../../shared/network/address-policy.ts';
import { TriggerName } from '../../../shared/wire/triggers.ts';
import { OPERATOR_ACCOUNT_ID } from '../../control/store/accounts.ts';

/** By the queue's name. */
export type Sources = Map<string, { account_id: string; trigger: string }>;

const BINDING = /^([\w-]{1,80}|[\w-]{1,75}\.fifo)=(?:(acct-[0-9a-z]{1,26})\/)?(.+)$/;

export function parseSources(text: string | undefined): Sources {
  const sources: Sources = new Map();
  for (const entry of listIn(text)) {
    const [, queue, account_id = OPERATOR_ACCOUNT_ID, trigger = ''] = BINDING.exec(entry) ?? [];
    if (!queue || !TriggerName.safeParse(trigger).success) {
      const form = 'QUEUE=TRIGGER or QUEUE=ACCOUNT/TRIGGER, with the names of the queue and the trigger';
      throw new Error(`The trigger source ${JSON.stringify(entry)} must be ${form}.`);
    }
    if (sources.has(queue)) throw new Error(`The queue ${queue} is named as a trigger source twice.`);
    sources.set(queue, { account_id, trigger });
  }
  return sources;
}
