import { getHost } from '../../../shared/store/hosts.ts';
import { hasLeft, type SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { destroy, finishDestroy, type OrderedBy } from '../../../shared/store/sandbox-transitions.ts';
import { changeSandbox, orderSandbox } from '../../../shared/store/sandboxes.ts';
import { type Caller, orderedByCaller } from '../caller.ts';
import type { Services } from '../services.ts';
import { watch } from './lookup.ts';

/** Orders a sandbox destroyed, if `why` gives a cause for its newest state, and finishes that if no host can. */
export async function beginDestroy(
  services: Services,
  seen: SandboxItem,
  why: (item: SandboxItem) => OrderedBy | undefined,
): Promise<SandboxItem> {
  const { item } = await orderSandbox(services, seen, (newest) => {
    const by = why(newest);
    return by && destroy(newest, by);
  });
  if (item.status !== 'destroying') return item;
  const host = item.owner && (await getHost(services.table, item.owner.host_id));
  if (host && host.status !== 'dead') return item;
  // A host that returns finds that it is no longer the owner, and drops its copy.
  return changeSandbox(services.table, item, (newest) => {
    const edit = finishDestroy(newest);
    return edit && { ...edit, meter: { stopped_at: host?.heartbeat_at } };
  });
}

export async function destroySandbox(caller: Caller, seen: SandboxItem): Promise<SandboxItem> {
  const item = await beginDestroy(caller, seen, () => orderedByCaller(caller, 'destroy'));
  return watch(caller, item, hasLeft('destroying'));
}
