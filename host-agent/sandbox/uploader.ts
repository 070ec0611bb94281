// A snapshot becomes a sandbox's own in this order: its name on the item and its pin, its packs, its manifest, and last
// the pointer. A crash between any two leaves the pointer on a snapshot that is whole.

import { backoffMs, sleep } from '../../shared/async.ts';
import { hasCode } from '../../shared/errors.ts';
import { newId } from '../../shared/ids.ts';
import { log } from '../../shared/log.ts';
import type { UploadOptions } from '../../shared/protocols/storage/storage.ts';
import { Serial } from '../../shared/serial.ts';
import { pinWhileNaming } from '../../shared/snapshots/pins.ts';
import type { SnapshotRef } from '../../shared/snapshots/ref.ts';
import type { SandboxEdit } from '../../shared/store/sandbox-edit.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { hasUnsavedWork, type SavedState, stateOf } from '../../shared/store/sandbox-state.ts';
import { markSaved } from '../../shared/store/sandbox-transitions.ts';
import { flushFollowUps } from '../../shared/store/sandboxes.ts';
import { isDiskLoss } from '../../shared/system/local-file.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Host } from '../host.ts';
import { NotOwner, type Ownership } from './ownership.ts';

export type Captured = NonNullable<SandboxItem['frozen']>;

interface SaveOptions extends UploadOptions {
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

  #store({ capture_id, ...facts }: Captured, options: UploadOptions): Promise<SavedState> {
    return this.#persist(async () => ({ ...facts, ...(await this.#upload(capture_id, options)) }));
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

  async #upload(
    captureId: number,
    options: UploadOptions,
  ): Promise<Pick<SavedState, 'ref' | 'stored_bytes' | 'uploaded_bytes'>> {
    const { table, bases, storage } = this.#host;
    const ref = this.#prepared ?? (await this.#newRef());
    this.#prepared = undefined;
    const { item } = this.#ownership;
    // A shared snapshot stays in the bucket only if it is pinned before it is published.
    if (item.follow_ups.some(({ kind }) => kind === 'pin_shared')) await flushFollowUps(table, item);
    await bases.publish(item.shared);
    const { storedBytes, uploadedBytes } = await storage.upload(this.#volume, captureId, ref, options);
    return { ref, stored_bytes: storedBytes, uploaded_bytes: uploadedBytes };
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

  async #persist<T>(step: () => Promise<T>): Promise<T> {
    const { signal } = this.#cancel;
    for (let attempt = 0; ; attempt++) {
      signal.throwIfAborted();
      try {
        return await step();
      } catch (error) {
        if (isDiskLoss(error)) this.refuseSaves(error.message);
        if (error instanceof NotOwner || signal.aborted || isLostByStorage(error) || isDiskLoss(error)) throw error;
        log.warn('a snapshot is not in the bucket yet; retrying', { sandbox_id: this.#ownership.item.id, error });
        await sleep(backoffMs(attempt, RETRY_FIRST_MS, RETRY_MAX_MS), signal);
      }
    }
  }
}
