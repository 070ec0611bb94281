// A snapshot becomes a sandbox's own in this order: its name on the item and its pin, its packs, its manifest, and last
// the pointer. A crash between any two leaves the pointer on a snapshot that is whole.

import { backoffMs, sleep } from '../../shared/async.ts';
import { hasCode } from '../../shared/errors.ts';
import { newId } from '../../shared/ids.ts';
import { log } from '../../shared/log.ts';
import type { Outcome } from '../../shared/protocols/host/orders.ts';
import type { UploadOptions } from '../../shared/protocols/storage/storage.ts';
import { Serial } from '../../shared/serial.ts';
import { pinWhileNaming } from '../../shared/snapshots/pins.ts';
import type { SnapshotRef } from '../../shared/snapshots/ref.ts';
import type { SandboxEdit } from '../../shared/store/sandbox-edit.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { hasUnsavedWork, type SavedState, stateOf } from '../../shared/store/sandbox-state.ts';
import { markSaved } from '../../shared/store/sandbox-transitions.ts';
import { flushFollowUps } from '../../shared/store/sandboxes.ts';
import { diskLoss, isDiskLoss } from '../../shared/system/local-file.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Host } from '../host.ts';
import { NotOwner, type Ownership } from './ownership.ts';

export type Captured = NonNullable<SandboxItem['frozen']>;

interface StoreOptions extends Omit<UploadOptions, 'stage'> {
  /** Has the snapshot staged first, and is called when forks on this host can start from it. */
  onStaged?: (outcome: Outcome) => void;
}

interface SaveOptions extends StoreOptions {
  /** An edit that goes with the write that moves the pointer. */
  also?: () => SandboxEdit;
}

const RETRY_FIRST_MS = 200;
const RETRY_MAX_MS = 15 * SECOND_MS;

/** A storage server that was restarted may not know a capture or an upload, and never will. */
function isLostByStorage(error: unknown): boolean {
  return hasCode(error, 'not_found', 'conflict');
}

/** Moves one volume's captures to the bucket, oldest first, for as long as it takes. */
export class Uploader {
  /** Set once a capture has proved unreadable, or the guest has had I/O errors. None is worth taking until it boots. */
  loss: Error | undefined;
  readonly #host: Host;
  readonly #ownership: Ownership;
  readonly #volume: string;
  readonly #cancel = new AbortController();
  /** What the volume was attached from, and then what its changes count against. */
  readonly #mapped: SnapshotRef[];
  #committed: SnapshotRef;
  readonly #turns = new Serial();
  #waiting = 0;
  /** Named and pinned for the next upload. */
  #prepared: SnapshotRef | undefined;

  constructor(host: Host, ownership: Ownership, volume: string, committed: SnapshotRef) {
    this.#host = host;
    this.#ownership = ownership;
    this.#volume = volume;
    this.#committed = committed;
    this.#mapped = ownership.item.held.slice(0, 1);
  }

  get idle(): boolean {
    return this.#waiting === 0;
  }

  /** Call it once the volume is attached. A fork that is not yet durable becomes so, or else `loss` says why not. */
  finishForkInBackground(): void {
    if (this.#ownership.item.staged) this.#inTurn(() => this.#persist(() => this.#finishFork())).catch(() => {});
  }

  /** Stores an edit that is followed by an upload. If no other is under way, the same write names that upload. */
  async prepare(decide: (item: SandboxItem) => SandboxEdit | undefined): Promise<void> {
    if (!this.idle) return void (await this.#ownership.write(decide));
    this.#prepared = undefined;
    this.#prepared = await this.#inTurn(() => this.#newRef(decide));
  }

  /** Resolves once the sandbox points at the capture. It rejects only when cancelled, or when either of them is lost. */
  save(captured: Captured, options: SaveOptions = {}): Promise<SavedState> {
    return this.#inTurn(() => this.#save(captured, options));
  }

  /** Puts a capture in the bucket, and leaves it to the caller to point at it. */
  store(captured: Captured): Promise<SavedState> {
    return this.#inTurn(() => this.#store(captured, {}));
  }

  /** Keeps the last good snapshot from being replaced by a damaged one. Gives the error for those who ask for a save. */
  refuseSaves(why: string): Error {
    this.loss = new Error(`${why} Copy out what you need, and then reboot it.`);
    return this.loss;
  }

  async settled(): Promise<void> {
    await this.#turns.run(() => {});
  }

  /** Gives up on whatever is not committed. */
  cancel(): void {
    this.#cancel.abort();
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    this.#waiting++;
    return this.#turns.run(() => work().finally(() => this.#waiting--));
  }

  #store(captured: Captured, { onStaged, ...options }: StoreOptions): Promise<SavedState> {
    // Staging needs room on the host's disk, which an upload can do without.
    return this.#persist((attempt) => this.#upload(captured, attempt === 0 ? { ...options, onStaged } : options));
  }

  async #save(captured: Captured, { also, ...options }: SaveOptions): Promise<SavedState> {
    const saved = await this.#store(captured, options);
    const pointing = await this.#persist(() =>
      this.#ownership.write((item) => {
        this.#cancel.signal.throwIfAborted();
        const stillFrozen = item.frozen?.capture_id === captured.capture_id;
        return { ...also?.(), saved, ...(stillFrozen && markSaved(item)) };
      }),
    );
    // A commit waits for the host's disk, and the volume of a pause that is saved is about to be removed.
    if (pointing.status === 'pausing' && !hasUnsavedWork(stateOf(pointing))) return saved;
    try {
      await this.#persist(() => this.#host.storage.commit(this.#volume, saved.ref));
      this.#committed = saved.ref;
    } catch (error) {
      // The snapshot is safe. Changes go on counting against the one before it.
      if (!isLostByStorage(error)) throw error;
    }
    return saved;
  }

  async #upload({ capture_id, ...facts }: Captured, { onStaged, ...options }: StoreOptions): Promise<SavedState> {
    await this.#finishFork();
    const ref = this.#prepared ?? (await this.#newRef());
    this.#prepared = undefined;
    if (!onStaged) await this.#publishShared();
    const result = await this.#host.storage.upload(this.#volume, capture_id, ref, { ...options, stage: !!onStaged });
    const saved = { ...facts, ref, stored_bytes: result.storedBytes, uploaded_bytes: result.uploadedBytes };
    if (result.staged) {
      onStaged?.({ item: this.#ownership.item, staged: { saved, builds_on: this.#committed } });
      await this.#publish(ref);
    } else if (onStaged) {
      await this.#publishShared();
    }
    return saved;
  }

  /** Forks may be running on a staged snapshot, so a failure is retried under the same name. */
  #publish(ref: SnapshotRef): Promise<void> {
    return this.#persist(async () => {
      await this.#publishShared();
      await this.#host.storage.publish(ref);
    });
  }

  async #publishShared(): Promise<void> {
    const { item } = this.#ownership;
    // A shared snapshot stays in the bucket only if it is pinned before it is published.
    if (item.follow_ups.some(({ kind }) => kind === 'pin_shared')) await flushFollowUps(this.#host.table, item);
    await this.#host.bases.publish(item.shared);
  }

  /**
   * Sees the staged snapshot that a fork started from into the bucket, whatever has become of its source, and makes it
   * the fork's durable point. Every snapshot of the fork's own cites it, and so comes after this.
   */
  async #finishFork(): Promise<void> {
    const ref = this.#ownership.item.staged?.saved.ref;
    if (!ref) return;
    await this.#publish(ref).catch((error: unknown) => {
      if (!isLostByStorage(error)) throw error;
      throw diskLoss('the snapshot that this fork started from is gone, and never reached the bucket', error);
    });
    await this.#ownership.write(({ staged }) => {
      this.#cancel.signal.throwIfAborted();
      return staged && { saved: staged.saved, staged: undefined };
    });
  }

  async #newRef(also?: (item: SandboxItem) => SandboxEdit | undefined): Promise<SnapshotRef> {
    const ownership = this.#ownership;
    const ref: SnapshotRef = `${ownership.item.lineage}/${newId()}`;
    await pinWhileNaming(this.#host.table, ref, ownership.item, async () => {
      let namedOn: number | undefined;
      await ownership.write((item) => {
        this.#cancel.signal.throwIfAborted();
        namedOn = item.generation;
        return { ...also?.(item), held: [...new Set([...this.#mapped, this.#committed, ref])] };
      });
      return namedOn;
    });
    return ref;
  }

  async #persist<T>(step: (attempt: number) => Promise<T>): Promise<T> {
    const { signal } = this.#cancel;
    for (let attempt = 0; ; attempt++) {
      signal.throwIfAborted();
      try {
        return await step(attempt);
      } catch (error) {
        if (isDiskLoss(error)) this.refuseSaves(error.message);
        if (error instanceof NotOwner || signal.aborted || isLostByStorage(error) || isDiskLoss(error)) throw error;
        log.warn('a snapshot is not in the bucket yet; retrying', { sandbox_id: this.#ownership.item.id, error });
        await sleep(backoffMs(attempt, RETRY_FIRST_MS, RETRY_MAX_MS), signal);
      }
    }
  }
}
