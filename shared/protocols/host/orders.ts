// The call that hands a host an order which has just been stored, so that it need not wait for its queue or read the item.
//
// The body is an `Order`, and the ticket has its digest. A host that takes it answers 200 at once, and ends that answer
// with the `Outcome` once there is one, or with `null` if it cannot tell.
import { hasLeft, isAskedFor, type SandboxItem } from '../../store/sandbox-item.ts';
import type { StagedState } from '../../store/sandbox-state.ts';

export const ORDER_CALL = 'order';

export interface Order {
  /** As the write that stored the order left it. */
  item: SandboxItem;
  /** Set if the order is for this checkpoint, and not for a change of status. */
  checkpointId?: string;
  /** The checkpoint is for forks on this host, so the caller would like to hear as soon as its snapshot is staged. */
  wantsStaged?: boolean;
}

export interface Outcome {
  item: SandboxItem;
  /** The checkpoint's snapshot, which is not in the bucket yet. */
  staged?: StagedState;
}

export function hasOutcome({ item: ordered, checkpointId }: Order, item: SandboxItem): boolean {
  if (item.generation <= ordered.generation) return false;
  return checkpointId ? !isAskedFor(item, checkpointId) : hasLeft(ordered.status)(item);
}

/** JSON that keeps an item's binary attributes. No key of an item's maps is a user's text. */
export function toText(value: Order | Outcome | null): string {
  return JSON.stringify(value, function (this: Record<string, unknown>, key, plain: unknown) {
    const original = this[key];
    return original instanceof Uint8Array ? { $bytes: Buffer.from(original).toString('base64') } : plain;
  });
}

export function fromText<T extends Order | Outcome | null>(text: string): T {
  return JSON.parse(text, (_key, value) => (value?.$bytes === undefined ? value : Buffer.from(value.$bytes, 'base64')));
}
