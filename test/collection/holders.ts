// What the API and the hosts do to items and pins, in their order and through their code, but without VMs.

import { isReady, pinCheckpoint, pinFor } from '../../functions/control/sandboxes/checkpoint-pins.ts';
import { beginDestroy } from '../../functions/control/sandboxes/destroy.ts';
import { OPERATOR_ACCOUNT_ID } from '../../functions/control/store/accounts.ts';
import { getHolder } from '../../functions/control/store/holders.ts';
import { newId } from '../../shared/ids.ts';
import { pin } from '../../shared/snapshots/pins.ts';
import { checkpointKey, deleteCheckpoint, getCheckpoint, withCheckpointKeys } from '../../shared/store/checkpoints.ts';
import { inheritanceOf, sandboxKey } from '../../shared/store/sandbox-item.ts';
import { changeSandbox, getSandbox, insertSandbox } from '../../shared/store/sandboxes.ts';
import { storedEdit } from '../support/stored-edit.ts';
import { download, rewritten, upload } from './pages.ts';

/** There is no host to notify. */
const queues = { async send() {} };
let lastFreeze = 0;

const newOwner = () => ({ host_id: 'host-1', url: '', queue_url: '', reservation_id: newId() });

async function edit({ table }, id, decide) {
  return changeSandbox(table, await getSandbox(table, id), (item) => storedEdit(item, decide(item)));
}

export function insert({ table }, fields = {}) {
  const { id = newId('sb') } = fields;
  const now = Date.now();
  return insertSandbox(table, {
    ...{ ...sandboxKey(id), id, generation: 0, name: `name-${id}`, ip: id, account_id: OPERATOR_ACCOUNT_ID },
    ...{ rootfs: 'devbox:1', shape: 's-1vcpu-256mb', vcpu: 1, mem_mib: 256, disk_mib: 10240, envs: [], labels: [] },
    ...{ status: 'paused', ordered: { actor: 'test', cause: 'create' }, owner_epoch: 1, runs: 0, lineage: id },
    ...{ checkpoints_wanted: [], shared: [], held: [], follow_ups: [], created_at: now, updated_at: now },
    ...fields,
  });
}

/** A sandbox's stay on a host. `mapped` and `committed` are the snapshots that the host still reads. */
export class Guest {
  constructor(item, from) {
    Object.assign(this, { id: item.id, lineage: item.lineage, epoch: item.owner_epoch });
    Object.assign(this, { mapped: from, committed: from, disk: from?.disk });
  }

  static async create(store, from) {
    return new Guest(await insert(store, { status: 'running', owner: newOwner() }), from);
  }

  /** Gives nothing if the sandbox is not paused. `restart` is laid over the order to resume. */
  static async resume(store, id, restart = {}) {
    const owner = newOwner();
    let item = await edit(store, id, ({ status }) =>
      status === 'paused' ? { status: 'resuming', owner, ...restart } : undefined,
    );
    const isOurs = (newest) => newest.owner?.reservation_id === owner.reservation_id;
    item = await changeSandbox(store.table, item, (newest) => {
      const { saved } = newest.rollback ?? newest;
      return isOurs(newest) && newest.status === 'resuming'
        ? storedEdit(newest, { status: 'running', saved, held: [saved.ref] })
        : undefined;
    });
    if (!isOurs(item) || item.status !== 'running') return undefined;
    const guest = new Guest(item, { ref: item.saved.ref });
    guest.takenAt = item.saved.taken_at;
    return guest;
  }

  async load({ bucket }) {
    this.mapped = this.committed = await download(bucket, this.mapped.ref);
    this.disk = this.mapped.disk;
    return this;
  }

  write(changes) {
    this.disk = rewritten(this.disk, changes);
    return this;
  }

  /** Gives `false` if the sandbox was taken from this host meanwhile. `onFreeze` learns the snapshot's `taken_at`. */
  async save(
    store,
    { onFreeze, send = (ref) => upload(store.bucket, ref, this.disk, this.committed, this.assets) } = {},
  ) {
    const saved = { ref: `${this.lineage}/${newId()}`, taken_at: ++lastFreeze, stored_bytes: 0 };
    onFreeze?.(saved.taken_at);
    const held = [this.mapped?.ref, this.committed?.ref, saved.ref].filter(Boolean);
    if (!(await this.#write(store, { held: [...new Set(held)] }))) return false;
    await pin(store.table, saved.ref, this.id);
    const uploaded = await send(saved.ref);
    if (!(await this.#write(store, { saved }))) return false;
    this.committed = uploaded;
    return true;
  }

  async pause(store, options) {
    if (!(await this.#write(store, { status: 'pausing' })) || !(await this.save(store, options))) return;
    await this.#write(store, { status: 'paused', owner: undefined });
  }

  async #write(store, fields) {
    let isOwner;
    await edit(store, this.id, ({ owner_epoch, status }) => {
      isOwner = owner_epoch === this.epoch && status !== 'destroying';
      return isOwner ? fields : undefined;
    });
    return isOwner;
  }
}

/** A checkpoint of what a sandbox last saved, or nothing if it has nothing. */
export async function checkpoint(store, sandboxId, fields = {}) {
  const source = await getSandbox(store.table, sandboxId);
  const id = newId('snap');
  const item = { ...checkpointKey(id), ...inheritanceOf(source), id, generation: 0, account_id: source.account_id };
  const creating = { sandbox_id: sandboxId, type: 'full', status: 'creating', shared: [], created_at: Date.now() };
  await store.table.advance(withCheckpointKeys({ ...item, ...creating, purpose: 'user', ...fields }));
  await changeSandbox(store.table, source, () => ({ deliver: { to: [id] } }));
  const made = await getCheckpoint(store.table, id);
  if (isReady(made)) return made;
  await deleteCheckpoint(store.table, id);
  return undefined;
}

/** Gives the id of a new paused sandbox, or nothing if the checkpoint was deleted first. */
export async function createFrom(store, from, id = newId('sb')) {
  const pinned = await pinFor(store.table, from, [id]);
  return pinned && (await insert(store, { id, lineage: pinned.lineage, saved: pinned.saved })).id;
}

export async function fork(store, sandboxId, id = newId('sb')) {
  const from = await checkpoint(store, sandboxId, { purpose: 'fork' });
  if (!from) return undefined;
  const child = await createFrom(store, from, id);
  await deleteCheckpoint(store.table, from.id);
  return child;
}

export async function rollBack(store, id, target) {
  const { pinned } = await pinCheckpoint(store.table, await getSandbox(store.table, id), target);
  if (pinned) return Guest.resume(store, id, { rollback: { saved: pinned.saved, shared: [] }, incoming: undefined });
  await edit(store, id, () => ({ incoming: undefined }));
  return undefined;
}

export async function destroy({ table }, id) {
  await beginDestroy({ table, queues }, await getSandbox(table, id), () => ({}));
}

/** A paused sandbox with a full disk, and after that one more pause for each of `rewrites`. */
export async function pausedSandbox(store, ...rewrites) {
  const guest = (await Guest.create(store)).write();
  for (const changes of rewrites) {
    await guest.save(store);
    guest.write(changes);
  }
  await guest.pause(store);
  return guest;
}

/** The disk that a sandbox or checkpoint would start from. */
export async function savedDisk({ table, bucket }, id) {
  return (await download(bucket, (await getHolder(table, id)).saved.ref)).disk;
}
