import { timestamp } from '../../../shared/time.ts';
import { MIB } from '../../../shared/units.ts';
import type { TemplateView } from '../../../shared/wire/templates.ts';
import type { TemplateItem } from '../../control/store/templates.ts';

export function templateView(item: TemplateItem): TemplateView {
  const { id, name, base, status, reason, shape, disk_mib } = item;
  const isReady = status === 'ready';
  return {
    id,
    name,
    base,
    status,
    reason,
    shape,
    disk_mib,
    ext4_size_bytes: isReady ? disk_mib * MIB : 0,
    steps: { total: item.steps_total, done: item.steps_done, cached: item.steps_cached },
    created_at: timestamp(item.created_at),
    built_at: isReady ? timestamp(item.ended_at) : undefined,
  };
}
