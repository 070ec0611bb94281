import { encodeTime } from 'ulid';
import { newId } from '../../shared/ids.ts';
import { type SandboxItem, sandboxKey } from '../../shared/store/sandbox-item.ts';
import { DAY_MS, MINUTE_MS } from '../../shared/units.ts';

export const MEM_MIB = 256;

/** As a pause leaves it. One was made each minute, until two days ago. */
export function pausedSandbox(account_id: string, index: number): SandboxItem {
  const at = Date.now() - 2 * DAY_MS - index * MINUTE_MS;
  const id = `sb-${encodeTime(at).toLowerCase()}${newId().slice(10)}`;
  const sizes = { stored_bytes: 1, uploaded_bytes: 1, disk_mib: 10_240 };
  return {
    ...{ ...sandboxKey(id), id, account_id, name: `box-${index}`, ip: '100.64.0.1', created_by: 'key', generation: 0 },
    ...{ rootfs: 'devbox:1', shape: 's-1vcpu-256mb', vcpu: 1, mem_mib: MEM_MIB, disk_mib: sizes.disk_mib, lineage: id },
    ...{ envs: [], labels: [['team', 'a']], shared: [], held: [], checkpoints_wanted: [], follow_ups: [] },
    ...{ status: 'paused', auto_resume: true, owner_epoch: 2, runs: 1, created_at: at, updated_at: at, paused_at: at },
    checkpoint_interval_seconds: 60,
    ordered: { actor: 'key', cause: 'pause' },
    saved: { ref: `${id}/${newId()}`, compatibility_key: 'any', taken_at: at, ...sizes },
  } as SandboxItem;
}
