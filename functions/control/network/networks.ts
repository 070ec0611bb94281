// A sandbox is listed on a network before it joins, and a network is deleted only if its list has not changed since
// each entry was found to be no member. So no sandbox is ever a member of a deleted network.

import { mapLimit } from '../../../shared/async.ts';
import { invalid, TorporError } from '../../../shared/errors.ts';
import { isEndingOrEnded } from '../../../shared/lifecycle.ts';
import { ABANDONED_AFTER_MS } from '../../../shared/limits.ts';
import {
  deleteNetwork,
  findNetwork,
  insertNetwork,
  isNetworkId,
  MEMBERS_MAX,
  NETWORKS_PER_ACCOUNT_MAX,
  type NetworkItem,
  networksOf,
} from '../../../shared/store/networks.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { Undo } from '../../../shared/undo.ts';
import { NETWORKS_PER_SANDBOX_MAX } from '../../../shared/wire/network.ts';
import type { Caller } from '../caller.ts';
import { madeEarlier, stableId } from '../idempotency/attempt.ts';
import { changeConnectivity } from './in-force.ts';

type Listing = NetworkItem['listed'][number];

const READS_AT_ONCE = 16;

const noSuchNetwork = (): TorporError => new TorporError('not_found', 'There is no such network.');

export async function ownNetwork({ table, actor }: Caller, ref: string): Promise<NetworkItem> {
  const network = await findNetwork(table, actor.account_id, ref);
  if (!network) throw noSuchNetwork();
  return network;
}

export async function createNetwork(caller: Caller, name: string): Promise<NetworkItem> {
  const { table, actor } = caller;
  const id = stableId(caller, 'net');
  const earlier = await madeEarlier(caller, () => findNetwork(table, actor.account_id, id));
  if (earlier) return earlier;
  if (isNetworkId(name)) throw invalid('name', "must not look like a network's id");
  if ((await networksOf(table, actor.account_id)).length >= NETWORKS_PER_ACCOUNT_MAX) {
    throw new TorporError('conflict', `An account may have ${NETWORKS_PER_ACCOUNT_MAX} networks. Delete one first.`);
  }
  const network = await insertNetwork(table, actor.account_id, name, id);
  if (!network) throw new TorporError('conflict', `You already have a network named "${name}".`, { name: 'is taken' });
  return network;
}

/** The members, and the entries that are neither members nor on their way to it. */
export async function membershipOf(
  { table }: Caller,
  network: NetworkItem,
): Promise<{ members: SandboxItem[]; lapsed: Listing[] }> {
  const items = await mapLimit(network.listed, READS_AT_ONCE, ({ sandbox_id }) => getSandbox(table, sandbox_id));
  const members = items.flatMap((item) =>
    item?.networks?.includes(network.id) && !isEndingOrEnded(item.status) ? item : [],
  );
  const lapsed = network.listed.filter(({ at }, index) => {
    const item = items[index];
    if (item && members.includes(item)) return false;
    return (item && isEndingOrEnded(item.status)) || Date.now() - at > ABANDONED_AFTER_MS;
  });
  return { members, lapsed };
}

/** An entry that was rewritten since it was read belongs to a newer join, and stays. */
function withoutEntries({ listed }: NetworkItem, entries: Listing[]): Listing[] {
  return listed.filter(
    (kept) => !entries.some(({ sandbox_id, at }) => sandbox_id === kept.sandbox_id && at === kept.at),
  );
}

async function unlist({ table }: Caller, network: NetworkItem, entries: Listing[]): Promise<void> {
  await table.change(network, (newest) => ({ ...newest, listed: withoutEntries(newest, entries) }));
}

/** Call this before storing the network on the sandboxes, so that it cannot be deleted meanwhile. */
export async function listOnNetwork(
  caller: Caller,
  undo: Undo,
  networkId: string,
  sandboxIds: string[],
): Promise<void> {
  const seen = await ownNetwork(caller, networkId);
  const lapsed = seen.listed.length + sandboxIds.length > MEMBERS_MAX ? (await membershipOf(caller, seen)).lapsed : [];
  const entries = sandboxIds.map((sandbox_id) => ({ sandbox_id, at: Date.now() }));
  const network = await caller.table.change(seen, (newest) => {
    if (newest.id !== networkId) throw noSuchNetwork();
    const others = withoutEntries(newest, lapsed).filter(({ sandbox_id }) => !sandboxIds.includes(sandbox_id));
    if (others.length + entries.length > MEMBERS_MAX) {
      throw new TorporError('conflict', `A network may have ${MEMBERS_MAX} members.`);
    }
    return { ...newest, listed: [...others, ...entries] };
  });
  undo.add(async () => {
    // The failure may have come after the item was written.
    const { members } = await membershipOf(caller, { ...network, listed: entries });
    const unused = entries.filter(({ sandbox_id }) => !members.some(({ id }) => id === sandbox_id));
    await unlist(caller, network, unused);
  });
}

export async function joinNetwork(caller: Caller, sandbox: SandboxItem, { id }: NetworkItem): Promise<void> {
  await Undo.onFailure(async (undo) => {
    await listOnNetwork(caller, undo, id, [sandbox.id]);
    await changeConnectivity(caller, sandbox, (item) => {
      const networks = [...new Set([...(item.networks ?? []), id])];
      if (networks.length <= NETWORKS_PER_SANDBOX_MAX) return { networks };
      throw new TorporError('conflict', `A sandbox may be in ${NETWORKS_PER_SANDBOX_MAX} networks.`);
    });
  });
}

export async function leaveNetwork(caller: Caller, sandbox: SandboxItem, network: NetworkItem): Promise<void> {
  if (!isEndingOrEnded(sandbox.status)) {
    await changeConnectivity(caller, sandbox, ({ networks }) => ({
      networks: networks?.filter((id) => id !== network.id),
    }));
  }
  const own = network.listed.filter(({ sandbox_id }) => sandbox_id === sandbox.id);
  // The entry of a sandbox that was no member belongs to a join that is under way.
  if (sandbox.networks?.includes(network.id)) await unlist(caller, network, own);
}

export async function removeNetwork(caller: Caller, network: NetworkItem): Promise<void> {
  const count = network.listed.length - (await membershipOf(caller, network)).lapsed.length;
  if (count > 0) {
    throw new TorporError(
      'conflict',
      `The network has ${count} ${count === 1 ? 'member' : 'members'}. Detach them first.`,
    );
  }
  if (!(await deleteNetwork(caller.table, network))) {
    throw new TorporError('conflict', 'The network changed while it was being deleted. Try again.');
  }
}
