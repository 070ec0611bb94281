import { type NetworkItem, networksOf } from '../../../../shared/store/networks.ts';
import { timestamp } from '../../../../shared/time.ts';
import { Ok, PageQuery, pageOf } from '../../../../shared/wire/common.ts';
import { SANDBOX } from '../../../../shared/wire/guest-routes.ts';
import { CreateNetwork, JoinNetwork, NetworkView } from '../../../../shared/wire/network.ts';
import {
  createNetwork,
  joinNetwork,
  leaveNetwork,
  membershipOf,
  ownNetwork,
  removeNetwork,
} from '../../../control/network/networks.ts';
import { paged } from '../../../control/paging.ts';
import { ownSandbox } from '../../../control/sandboxes/lookup.ts';
import type { AddRoute } from '../../http/context.ts';

const NETWORKS = '/v1/networks';
const OK = { ok: true } as const;

function networkView({ id, name, created_at }: NetworkItem): NetworkView {
  return { id, name, created_at: timestamp(created_at) };
}

export function networkRoutes(add: AddRoute): void {
  add(
    {
      method: 'POST',
      path: NETWORKS,
      summary: 'Create a private network',
      once: 'resumable',
      body: CreateNetwork,
      data: NetworkView,
    },
    async ({ caller, body }) => networkView(await createNetwork(caller, body.name)),
  );

  add(
    { method: 'GET', path: NETWORKS, summary: 'List networks, by name', query: PageQuery, data: pageOf(NetworkView) },
    async ({ caller, query }) => paged(await networksOf(caller.table, caller.actor.account_id), query, networkView),
  );

  add(
    { method: 'GET', path: `${NETWORKS}/:ref`, summary: 'Describe a network and its members', data: NetworkView },
    async ({ caller, param }) => {
      const network = await ownNetwork(caller, param('ref'));
      const items = (await membershipOf(caller, network)).members;
      const members = items.map(({ id, status, ip, name }) => ({ sandbox_id: id, status, ip, name }));
      return { ...networkView(network), member_count: members.length, members };
    },
  );

  add(
    { method: 'DELETE', path: `${NETWORKS}/:ref`, summary: 'Delete a network that has no members', data: Ok },
    async ({ caller, param }) => {
      await removeNetwork(caller, await ownNetwork(caller, param('ref')));
      return OK;
    },
  );

  add(
    { method: 'POST', path: `${SANDBOX}/networks`, summary: 'Join a network', body: JoinNetwork, data: Ok },
    async ({ caller, param, body }) => {
      await joinNetwork(caller, await ownSandbox(caller, param('id')), await ownNetwork(caller, body.id));
      return OK;
    },
  );

  add(
    { method: 'DELETE', path: `${SANDBOX}/networks/:ref`, summary: 'Leave a network', data: Ok },
    async ({ caller, param }) => {
      await leaveNetwork(caller, await ownSandbox(caller, param('id')), await ownNetwork(caller, param('ref')));
      return OK;
    },
  );
}
