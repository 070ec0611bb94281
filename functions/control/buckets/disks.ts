import { accepted } from '../../../shared/buckets/answers.ts';
import { dialLocally, isLocalStore } from '../../../shared/buckets/local.ts';
import { probe } from '../../../shared/buckets/probe.ts';
import { assumeRole, externalIdOf } from '../../../shared/buckets/roles.ts';
import { addressOf, Store, type StoreKeys } from '../../../shared/buckets/store.ts';
import { invalid, TorporError } from '../../../shared/errors.ts';
import { newId } from '../../../shared/ids.ts';
import { listIn } from '../../../shared/network/address-policy.ts';
import { dialFromEnvironment } from '../../../shared/network/dial.ts';
import {
  DISKS_PER_ACCOUNT_MAX,
  type DiskFolder,
  type DiskItem,
  diskKey,
  disksOf,
} from '../../../shared/store/disks.ts';
import type { CreateDisk, DiskCredentials, DiskTrust } from '../../../shared/wire/disks.ts';
import { type Caller, isOperator } from '../caller.ts';
import { stableId } from '../idempotency/attempt.ts';

export const noSuchDisk = (): TorporError => new TorporError('not_found', 'There is no such disk.');

/** By id or by name. No name has an underscore. */
export async function ownDisk({ table, actor }: Caller, ref: string): Promise<DiskItem> {
  const disk = /^[a-z0-9-]{1,63}$/.test(ref)
    ? await table.get<DiskItem>(diskKey(actor.account_id, ref))
    : (await disksOf(table, actor.account_id)).find(({ id }) => id === ref);
  if (!disk) throw noSuchDisk();
  return disk;
}

export function folderOf(disk: DiskItem, subPath?: string | null): DiskFolder {
  const prefix = [disk.sub_path, subPath].map((path) => (path ? `${path}/` : '')).join('');
  return { disk_id: disk.id, name: disk.name, prefix };
}

export function diskTrust({ actor }: Caller): DiskTrust {
  const principals = listIn(process.env.TORPOR_DISK_ROLE_PRINCIPALS);
  if (principals.length > 0) return { principals, external_id: externalIdOf(actor.account_id) };
  throw new TorporError('conflict', 'This deployment takes no roles: its operator has not named a principal for them.');
}

async function keysOfRole(caller: Caller, disk: DiskItem): Promise<StoreKeys> {
  const { principals, external_id } = diskTrust(caller);
  const [keys, strangers] = await Promise.all([assumeRole(disk), assumeRole({ ...disk, account_id: newId('nobody') })]);
  if (keys && !strangers) return keys;
  // A role that takes any external id is open to every account here, and may not be the caller's at all.
  const wanted = `must trust ${principals.join(' and ')} with the external id ${external_id}, and with no other`;
  throw invalid('credentials.role_arn', wanted);
}

/** Tries credentials on the store, and gives the fields that hold them. */
async function provenCredentials(
  caller: Caller,
  disk: DiskItem,
  { access_key = '', secret_key = '', role_arn }: DiskCredentials,
): Promise<Pick<DiskItem, 'sealed_keys' | 'role_arn'>> {
  const keys = role_arn
    ? await keysOfRole(caller, { ...disk, role_arn })
    : { accessKeyId: access_key, secretAccessKey: secret_key };
  const store = new Store(disk.config, disk.local ? dialLocally : dialFromEnvironment());
  try {
    await probe(disk.config, folderOf(disk).prefix, (request) => store.send(keys, request).then(accepted));
  } finally {
    store.close();
  }
  if (role_arn) return { role_arn, sealed_keys: undefined };
  return { role_arn, sealed_keys: await caller.secrets.seal(JSON.stringify(keys), { purpose: 'disk', id: disk.id }) };
}

export async function createDisk(
  caller: Caller,
  { name, config, credentials, sub_path }: CreateDisk,
): Promise<DiskItem> {
  const { table, actor } = caller;
  const taken = new TorporError('conflict', `You already have a disk named "${name}".`, { name: 'is taken' });
  const id = `disk_${stableId(caller).toUpperCase()}`;
  const others = await disksOf(table, actor.account_id);
  const earlier = others.find((other) => other.id === id);
  if (earlier) return earlier;
  if (others.some((other) => other.name === name)) throw taken;
  if (others.length >= DISKS_PER_ACCOUNT_MAX) {
    throw new TorporError('conflict', `An account may have ${DISKS_PER_ACCOUNT_MAX} disks. Delete one first.`);
  }
  const disk: DiskItem = {
    ...diskKey(actor.account_id, name),
    generation: 0,
    id,
    account_id: actor.account_id,
    name,
    config,
    sub_path: sub_path || undefined,
    local: (isOperator(caller) && (await isLocalStore(addressOf(config).host))) || undefined,
    created_at: Date.now(),
  };
  const stored = await table.advance({ ...disk, ...(await provenCredentials(caller, disk, credentials)) });
  if (!stored) throw taken;
  return stored;
}

/** No host is told. Each reads the item again within seconds, or at once when the store refuses the old keys. */
export async function rotateDisk(caller: Caller, seen: DiskItem, credentials: DiskCredentials): Promise<DiskItem> {
  const fields = await provenCredentials(caller, seen, credentials);
  return caller.table.change(seen, (newest) => {
    if (newest.id !== seen.id) throw noSuchDisk();
    return { ...newest, ...fields, rotated_at: Date.now() };
  });
}
