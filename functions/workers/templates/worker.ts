import { setMaxListeners } from 'node:events';
import { sleep } from '../../../shared/async.ts';
import type { Key } from '../../../shared/aws/table.ts';
import { log } from '../../../shared/log.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { type ControlServices, controlServicesFromEnvironment } from '../../control/caller.ts';
import type { Services } from '../../control/services.ts';
import { TEMPLATE_DUE, TEMPLATE_PREFIX } from '../../control/store/templates.ts';
import { expireUpload } from '../../control/templates/context/uploads.ts';
import { dueKeys, inFairOrder } from '../due-keys.ts';
import { HAND_OVER_AFTER_MS } from '../jobs.ts';
import { TemplateLease } from './lease.ts';
import { takeTurn } from './turn.ts';

export const EVERY_MS = SECOND_MS;

const TURNS_AT_ONCE_MAX = 32;

let api: ControlServices | undefined;

async function attend(services: Services, key: Key, now: number, handOver: AbortSignal): Promise<void> {
  if (!key.pk.startsWith(TEMPLATE_PREFIX)) return expireUpload(services.table, key, now);
  api ??= controlServicesFromEnvironment();
  const lease = await TemplateLease.acquire(services.table, key.pk.slice(TEMPLATE_PREFIX.length), now);
  if (lease) await takeTurn({ ...api, ...services }, lease, now, handOver);
}

/**
 * Attends to every template and upload that is due, and to those that become due meanwhile. It returns when it has
 * nothing left in hand. Any number of calls may overlap.
 */
export async function runTemplateBuilds(services: Services): Promise<{ turns: number }> {
  const handOver = new AbortController();
  setMaxListeners(0, handOver.signal);
  const timer = setTimeout(() => handOver.abort(), HAND_OVER_AFTER_MS);
  const inHand = new Map<string, Promise<unknown>>();
  let turns = 0;
  try {
    while (!handOver.signal.aborted) {
      const due = dueKeys(services.table, TEMPLATE_DUE, Date.now()).then(inFairOrder);
      for (const key of await due.catch(whileBusy(inHand))) {
        const name = `${key.pk} ${key.sk}`;
        if (inHand.has(name) || inHand.size >= TURNS_AT_ONCE_MAX) continue;
        const turn = attend(services, key, Date.now(), handOver.signal).catch((error: unknown) =>
          log.warn('could not attend to a template or an upload; it stays due', { key: name, error }),
        );
        inHand.set(
          name,
          turn.finally(() => inHand.delete(name)),
        );
        turns++;
      }
      if (inHand.size === 0) break;
      await sleep(EVERY_MS);
    }
    await Promise.all(inHand.values());
    return { turns };
  } finally {
    clearTimeout(timer);
  }
}

/** Builds in hand outlast a failed look for more. */
function whileBusy(inHand: Map<string, unknown>): (error: unknown) => Key[] {
  return (error) => {
    if (inHand.size === 0) throw error;
    return [];
  };
}
