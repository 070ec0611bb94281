// Verification starts from the table as well as the bucket, so that it also notices a lineage that has vanished whole.
// It only reads, and may run beside the collector and the hosts.
import { mapLimit } from '../../../shared/async.ts';
import type { Table } from '../../../shared/aws/table.ts';
import { isSharedLineage, manifestKey } from '../../../shared/snapshots/keys.ts';
import { HOST_HOLDER_PREFIX, pinsOf } from '../../../shared/snapshots/pins.ts';
import type { SnapshotRef } from '../../../shared/snapshots/ref.ts';
import { checkpointsOf, getCheckpoint } from '../../../shared/store/checkpoints.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { sandboxesOf } from '../../../shared/store/sandboxes.ts';
import { allAccounts } from '../../control/store/accounts.ts';
import { getHolder, type Holder, isCheckpoint } from '../../control/store/holders.ts';
import { templatesOf } from '../../control/store/templates.ts';
import { classifyPins, committedRefsOf } from './live-pins.ts';
import { listLineages, type Store } from './objects.ts';
import { type Fault, SnapshotChecker } from './snapshot-checker.ts';

const HOLDERS_AT_ONCE = 16;

export interface Affected {
  /** A `host` starts new sandboxes from the damaged snapshot. */
  kind: 'sandbox' | 'checkpoint' | 'template' | 'host';
  id: string;
  name?: string;
  account_id?: string;
}

export interface Damage extends Fault {
  affects: Affected[];
}

export interface Verdict {
  checked: SnapshotChecker['checked'];
  damage: Damage[];
}

/** What the table's indexes say exists. They may lag, so each holder is read again before it is believed. */
interface Inventory {
  /** The ids of holders, by lineage. */
  lineages: Map<string, Set<string>>;
  /** By the id of their checkpoint. */
  templates: Map<string, Affected[]>;
}

async function takeInventory(table: Table): Promise<Inventory> {
  const inventory: Inventory = { lineages: new Map(), templates: new Map() };
  const note = ({ id, lineage, saved }: Pick<Holder, 'id' | 'lineage' | 'saved'>): void => {
    if (saved) inventory.lineages.set(lineage, (inventory.lineages.get(lineage) ?? new Set<string>()).add(id));
  };
  for await (const account of allAccounts(table)) {
    for await (const sandbox of sandboxesOf<SandboxItem>(table, account.id, { only: ['id', 'lineage', 'saved'] }))
      note(sandbox);
    for await (const checkpoint of checkpointsOf(table, account.id)) note(checkpoint);
    for await (const { id, name, account_id, checkpoint_id } of templatesOf(table, account.id)) {
      const checkpoint = checkpoint_id && (await getCheckpoint(table, checkpoint_id));
      if (!checkpoint) continue;
      note(checkpoint);
      const others = inventory.templates.get(checkpoint.id) ?? [];
      inventory.templates.set(checkpoint.id, [...others, { kind: 'template', id, name, account_id }]);
    }
  }
  return inventory;
}

class Verification {
  readonly #store: Store;
  readonly #inventory: Inventory;
  readonly #checker: SnapshotChecker;
  readonly #damage = new Map<string, Damage>();

  constructor(store: Store, inventory: Inventory) {
    this.#store = store;
    this.#inventory = inventory;
    this.#checker = new SnapshotChecker(store.bucket);
  }

  get verdict(): Verdict {
    return { checked: this.#checker.checked, damage: [...this.#damage.values()] };
  }

  /** Sandboxes' needs of a shared lineage are checked with their own snapshots. This adds what hosts need. */
  async checkShared(lineage: string, listed: Set<string>): Promise<void> {
    const heldByHosts = async (): Promise<{ ref: SnapshotRef; holder: string }[]> =>
      (await classifyPins(this.#store, lineage)).live.filter(({ holder }) => holder.startsWith(HOST_HOLDER_PREFIX));
    // One that is pinned but not listed has not been published yet.
    for (const { ref, holder } of (await heldByHosts()).filter((held) => listed.has(manifestKey(held.ref)))) {
      const faults = await this.#checker.faultsOf(ref);
      if (faults.length === 0 || !(await heldByHosts()).some((held) => held.ref === ref)) continue;
      this.#report(faults, [{ kind: 'host', id: holder.slice(HOST_HOLDER_PREFIX.length) }]);
    }
  }

  async checkLineage(lineage: string): Promise<void> {
    const { table } = this.#store;
    const pinHolders = (await pinsOf(table, lineage)).map(({ holder }) => holder);
    const ids = [...new Set([...(this.#inventory.lineages.get(lineage) ?? []), ...pinHolders])];
    const holders = await mapLimit(ids, HOLDERS_AT_ONCE, (id) => getHolder(table, id));
    // After the holders, since each was pinned before it was committed.
    const pinned = new Set((await pinsOf(table, lineage)).map(({ ref, holder }) => `${ref} ${holder}`));
    for (const holder of holders.filter((found) => found !== undefined)) {
      // A VM that was started from a base names it, and has it pinned through its lineage.
      for (const ref of committedRefsOf(holder).filter((held) => held.startsWith(`${lineage}/`))) {
        const unpinned = { object: manifestKey(ref), problem: `Snapshot ${ref} lacks a pin, so it may be collected.` };
        const faults = [
          ...(await this.#checker.faultsOf(ref)),
          ...(pinned.has(`${ref} ${holder.id}`) ? [] : [unpinned]),
        ];
        // What its holder has let go of since may rightly have been collected.
        const newest = faults.length > 0 && (await getHolder(table, holder.id));
        if (newest && committedRefsOf(newest).includes(ref)) this.#report(faults, this.#usersOf(newest));
      }
    }
    this.#checker.forget(lineage);
  }

  #usersOf(holder: Holder): Affected[] {
    const { id, name, account_id } = holder;
    const kind = isCheckpoint(holder) ? 'checkpoint' : 'sandbox';
    return this.#inventory.templates.get(id) ?? [{ kind, id, name, account_id }];
  }

  #report(faults: Fault[], users: Affected[]): void {
    for (const fault of faults) {
      const damage = this.#damage.get(fault.object) ?? { ...fault, affects: [] };
      this.#damage.set(fault.object, damage);
      damage.affects.push(...users.filter(({ id }) => !damage.affects.some((known) => known.id === id)));
    }
  }
}

/** Checks every manifest that something holds, and every frame that it cites. It throws if a service is away. */
export async function verify(store: Store): Promise<Verdict> {
  const inventory = await takeInventory(store.table);
  const verification = new Verification(store, inventory);
  const lineages = new Set(inventory.lineages.keys());
  for await (const { lineage, objects } of listLineages(store.bucket)) {
    if (isSharedLineage(lineage)) await verification.checkShared(lineage, new Set(objects.map(({ key }) => key)));
    else lineages.add(lineage);
  }
  for (const lineage of lineages) await verification.checkLineage(lineage);
  return verification.verdict;
}
