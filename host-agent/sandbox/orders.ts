// An order that the API hands over comes with its item, which saves the host a read. But the call may arrive late, when
// the sandbox already runs elsewhere, and a guest starts before the host's first write could find that out. An epoch
// ends in only two ways: its host's lease is revoked, or that host lets go. So a host starts a guest on the word of such
// an item only if it still has the lease under which the room was reserved, and has not had that epoch before.
import { orTimeout } from '../../shared/async.ts';
import { CLOCK_SKEW_MAX_MS, LIFECYCLE_WAIT_MS, TICKET_TTL_MS } from '../../shared/limits.ts';
import { hasOutcome, type Order, type Outcome } from '../../shared/protocols/host/orders.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';

/** An older item is read again. */
const ITEM_AGE_MAX_MS = TICKET_TTL_MS;
/** An epoch is remembered until every item that shows it as this host's is too old. */
const REMEMBERED_MS = ITEM_AGE_MAX_MS + 2 * CLOCK_SKEW_MAX_MS;

/** The epochs in which a host has lately had sandboxes. */
export class PastEpochs {
  /** Oldest first. */
  readonly #left = new Map<string, { epoch: number; at: number }>();

  add(id: string, epoch: number, now: number = Date.now()): void {
    this.#left.delete(id);
    this.#left.set(id, { epoch, at: now });
    for (const [other, { at }] of this.#left) {
      if (now - at <= REMEMBERED_MS) break;
      this.#left.delete(other);
    }
  }

  /** Whether a host with this lease, and with nothing of the sandbox, is certain to own it as the item says. */
  isStillOwner(item: SandboxItem, leaseId: string | undefined, now: number = Date.now()): boolean {
    const isNew = item.owner_epoch > (this.#left.get(item.id)?.epoch ?? 0);
    return (
      isNew && now - item.updated_at < ITEM_AGE_MAX_MS && leaseId !== undefined && item.owner?.lease_id === leaseId
    );
  }
}

/** The calls that wait for the outcomes of one sandbox's orders. */
export class Outcomes {
  readonly #waiting = new Map<Order, (outcome: Outcome | undefined) => void>();

  /** Gives `undefined` if the caller has to look in the table. */
  of(order: Order): Promise<Outcome | undefined> {
    const outcome = new Promise<Outcome | undefined>((resolve) => this.#waiting.set(order, resolve));
    return orTimeout(outcome, LIFECYCLE_WAIT_MS).finally(() => this.#waiting.delete(order));
  }

  report(item: SandboxItem): void {
    for (const [order, resolve] of this.#waiting) if (hasOutcome(order, item)) resolve({ item });
  }

  /** The function that answers those who want these checkpoints' snapshot staged, if anyone does. */
  wantingStaged(checkpointIds: string[]): ((outcome: Outcome) => void) | undefined {
    const wanting = [...this.#waiting].filter(
      ([{ wantsStaged, checkpointId = '' }]) => wantsStaged && checkpointIds.includes(checkpointId),
    );
    if (wanting.length === 0) return undefined;
    return (outcome) => {
      for (const [, resolve] of wanting) resolve(outcome);
    };
  }

  giveUp(): void {
    for (const resolve of this.#waiting.values()) resolve(undefined);
  }
}
