import { TorporError } from '../../../../shared/errors.ts';
import { normalizeRules } from '../../../../shared/network/egress-rules.ts';
import { isCapped } from '../../../../shared/store/connectivity.ts';
import type { SandboxItem } from '../../../../shared/store/sandbox-item.ts';
import { SANDBOX } from '../../../../shared/wire/guest-routes.ts';
import {
  BandwidthView,
  EgressView,
  PresetsView,
  QUOTA_MAX_BYTES,
  Recharge,
  SetEgress,
  UNMETERED,
} from '../../../../shared/wire/network.ts';
import type { Caller } from '../../../control/caller.ts';
import { changeConnectivity, trafficOf } from '../../../control/network/in-force.ts';
import { presetsVersion } from '../../../control/network/presets.ts';
import { ownSandbox } from '../../../control/sandboxes/lookup.ts';
import type { AddRoute } from '../../http/context.ts';

async function bandwidthOf(caller: Caller, item: SandboxItem): Promise<BandwidthView> {
  const traffic = await trafficOf(caller, item);
  const quota = item.bandwidth_quota_bytes;
  return {
    id: item.id,
    quota_bytes: quota ?? UNMETERED,
    ...traffic,
    remaining_bytes: quota === undefined ? UNMETERED : Math.max(0, quota - traffic.used_bytes),
    capped: isCapped(item, traffic),
  };
}

export function egressRoutes(add: AddRoute): void {
  add(
    { method: 'GET', path: '/v1/egress/presets', summary: 'List egress presets', data: PresetsView },
    ({ caller }) => ({
      version: presetsVersion(caller.presets),
      presets: caller.presets,
    }),
  );

  const rules = { path: `${SANDBOX}/egress`, data: EgressView };
  add({ ...rules, method: 'GET', summary: 'Get the egress rules' }, async ({ caller, param }) => {
    const { id, egress = [] } = await ownSandbox(caller, param('id'));
    return { id, egress };
  });

  add(
    { ...rules, method: 'PUT', summary: 'Replace the egress rules', body: SetEgress },
    async ({ caller, param, body }) => {
      const item = await ownSandbox(caller, param('id'));
      const egress = normalizeRules(body.egress ?? [], caller.presets);
      await changeConnectivity(caller, item, () => ({ egress: egress.length > 0 ? egress : undefined }));
      return { id: item.id, egress };
    },
  );

  add(
    { method: 'GET', path: `${SANDBOX}/bandwidth`, summary: 'Get byte counts and the quota', data: BandwidthView },
    async ({ caller, param }) => bandwidthOf(caller, await ownSandbox(caller, param('id'))),
  );

  add(
    {
      method: 'POST',
      path: `${SANDBOX}/bandwidth/recharge`,
      summary: 'Add to the bandwidth quota, if there is one',
      once: 'unrepeatable',
      body: Recharge,
      data: BandwidthView,
    },
    async ({ caller, param, body }) => {
      const item = await changeConnectivity(caller, await ownSandbox(caller, param('id')), (newest) => {
        const quota = newest.bandwidth_quota_bytes && newest.bandwidth_quota_bytes + body.add_bytes;
        if (quota && quota > QUOTA_MAX_BYTES) throw new TorporError('conflict', 'The quota is as large as it can be.');
        return { bandwidth_quota_bytes: quota };
      });
      return bandwidthOf(caller, item);
    },
  );
}
