import { backoffMs, sleep } from '../../shared/async.ts';
import { log } from '../../shared/log.ts';
import type { Notice } from '../../shared/protocols/guest/messages.ts';
import type { SandboxEdit } from '../../shared/store/sandbox-edit.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { destroy, orderedBy, pause } from '../../shared/store/sandbox-transitions.ts';
import { MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import { audit } from '../audit.ts';
import type { Host } from '../host.ts';
import { outcomeOf } from '../http/running-command.ts';
import type { GuestAccess } from './gate.ts';
import type { Ownership } from './ownership.ts';

/** Before the first look, so that a guest that has just woken serves its first request undisturbed. */
const SETTLE_MS = SECOND_MS;
/** Between looks, which bounds what a guest can make its host write. */
const REST_MS = 250;
const WAIT_MS = 30 * MINUTE_MS;

/** Any process in a guest can ask for its destruction, so its user must have allowed that. Otherwise it is paused. */
function orderFor({ action, reason }: Extract<Notice, { type: 'self' }>, item: SandboxItem): SandboxEdit | undefined {
  const by = orderedBy('guest', reason ? `self ${action}: ${reason}` : `self ${action}`);
  if (action === 'delete' && item.self_destroy) return destroy(item, by);
  return pause(item, by, { destroyRefused: action === 'delete' || undefined });
}

/** Acts on what a guest has to say of its own accord, until the guest stops. */
export async function handleNotices(
  host: Host,
  ownership: Ownership,
  { guest, ended }: GuestAccess,
  requestStep: () => void,
): Promise<void> {
  const { id } = ownership.item;
  const handle = async (notice: Notice): Promise<void> => {
    if (notice.type === 'self') return ownership.write((item) => orderFor(notice, item)).then(requestStep);
    const { id: process_id, cmd, exitCode } = notice;
    const ending = { outcome: outcomeOf(notice), exit_code: exitCode ?? undefined };
    audit(host.table, id, { type: 'command', at: Date.now(), actor: 'guest', cmd, process_id, ...ending });
  };

  let taken: Notice[] = [];
  for (let failures = 0, restMs = SETTLE_MS; !ended.aborted; ) {
    try {
      await sleep(restMs, ended);
      if (taken.length === 0) taken = await guest.notices(WAIT_MS);
      for (const notice of taken) {
        await handle(notice);
        taken = taken.slice(1);
      }
      [failures, restMs] = [0, REST_MS];
    } catch (error) {
      if (ended.aborted) return;
      if (failures === 0) log.warn('could not hear from a guest', { sandbox_id: id, error });
      restMs = backoffMs(failures++, SECOND_MS, MINUTE_MS);
    }
  }
}
