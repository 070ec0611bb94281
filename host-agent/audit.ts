import { backoffMs, sleep } from '../shared/async.ts';
import type { Table } from '../shared/aws/table.ts';
import { log } from '../shared/log.ts';
import { type Action, recordAction } from '../shared/store/audit.ts';
import { SECOND_MS } from '../shared/units.ts';

/** Lets the call's answer go out before the audit entry is written. */
const DELAY_MS = 20;
const ATTEMPTS_MAX = 5;

/**
 * Adds to a sandbox's audit trail in the background. If the table stays unreachable, the entry is lost and the call is
 * not.
 */
export function audit(table: Table, sandboxId: string, action: Action): void {
  const write = async (): Promise<void> => {
    await sleep(DELAY_MS);
    for (let attempt = 1; ; attempt++) {
      try {
        return await recordAction(table, sandboxId, action);
      } catch (error) {
        if (attempt === ATTEMPTS_MAX)
          return log.error('an audit entry was lost', { sandbox_id: sandboxId, action, error });
        await sleep(backoffMs(attempt, SECOND_MS, 15 * SECOND_MS));
      }
    }
  };
  void write();
}
