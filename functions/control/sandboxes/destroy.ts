import { isDoomed } from '../../../shared/lifecycle.ts';
import { getHost } from '../../../shared/store/hosts.ts';
import type { SandboxEdit } from '../../../shared/store/sandbox-edit.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { changeSandbox, orderSandbox } from '../../../shared/store/sandboxes.ts';
import type { Services } from '../services.ts';

/** Orders a sandbox destroyed, if `why` gives a cause for its newest state, and finishes that if no host can. */
export async function beginDestroy(
  services: Services,
  seen: SandboxItem,
  why: (item: SandboxItem) => Pick<SandboxEdit, 'ordered' | 'request_id'> | undefined,
): Promise<SandboxItem> {
  const { item } = await orderSandbox(services, seen, (newest) => {
    const cause = isDoomed(newest.status) ? undefined : why(newest);
    return cause && { status: 'destroying', ...cause };
  });
  if (item.status !== 'destroying') return item;
  const host = item.owner && (await getHost(services.table, item.owner.host_id));
  if (host && host.status !== 'dead') return item;
  // A host that returns finds that it is no longer the owner, and drops its copy.
  return changeSandbox(services.table, item, ({ status }) =>
    status === 'destroying' ? { status: 'destroyed', meter: { stopped_at: host?.heartbeat_at } } : undefined,
  );
}
