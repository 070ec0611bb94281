import { hasCode, messageOf } from '../../shared/errors.ts';
import { log } from '../../shared/log.ts';
import type { MountSpec } from '../../shared/protocols/guest/messages.ts';
import { Serial } from '../../shared/serial.ts';
import type { Mount } from '../../shared/store/disks.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Guest } from '../guest/guest.ts';
import type { Ownership } from '../sandbox/ownership.ts';
import { sanitize } from './upload-tracker.ts';

/**
 * Shorter than the interval of the host's review of its sandboxes, so that each review checks for dead and failed
 * mounts.
 */
const RECHECK_AFTER_MS = scaled(20 * SECOND_MS);
const ERROR_MAX_CHARS = 500;

/** Keeps a guest's mounts as its item lists them, from one wake until it stops. Nothing here rejects. */
export class Mounter {
  readonly guest: Guest;
  readonly #ownership: Ownership;
  readonly #probe: (mount: Mount) => Promise<void>;
  readonly #mounting = new Map<string, Promise<void>>();
  /**
   * Serialises calls to the guest, so that an older list cannot arrive after a newer one, nor a mount after a list that
   * omits it.
   */
  readonly #turns = new Serial();
  /** The list that the guest was last given. */
  #lastSent: { ids: string; at: number } | undefined = { ids: '', at: 0 };
  #ended = false;

  /** `probe` throws the reason why a mount would not work, since s3fs itself gives none. */
  constructor(guest: Guest, ownership: Ownership, probe: (mount: Mount) => Promise<void>) {
    this.guest = guest;
    this.#ownership = ownership;
    this.#probe = probe;
  }

  /** For a guest that has or needs mounts. Waits for them, except for those that had failed before. */
  async wake(): Promise<void> {
    const notFailed = this.#wanted.filter(({ outcome }) => !outcome?.error);
    this.#lastSent = undefined;
    await this.review();
    await Promise.all(notFailed.map(({ id }) => this.#mounting.get(id)));
  }

  /** Waits for what has to be unmounted, and starts on what has to be mounted. */
  review(): Promise<void> {
    return this.#turns.run(() => this.#compare());
  }

  end(): void {
    this.#ended = true;
  }

  get #wanted(): Mount[] {
    return this.#ownership.item.mounts ?? [];
  }

  #specOf({ id, mount_path, read_only }: Mount): MountSpec {
    return { id, path: mount_path, readOnly: read_only, user: this.#ownership.item.command_defaults?.user };
  }

  async #compare(): Promise<void> {
    const wanted = this.#wanted;
    const ids = wanted.map(({ id }) => id).join();
    const settled = wanted.filter(({ id }) => !this.#mounting.has(id));
    const isOld = performance.now() - (this.#lastSent?.at ?? 0) > RECHECK_AFTER_MS;
    if (this.#ended || (ids === this.#lastSent?.ids && !settled.some(({ outcome }) => !outcome || isOld))) return;
    try {
      const live = await this.guest.keepMounts(wanted.map((mount) => this.#specOf(mount)));
      this.#lastSent = { ids, at: performance.now() };
      // A mount that had failed keeps its error while it is retried.
      await this.#record(settled, ({ id, outcome }) => (live.includes(id) ? {} : outcome?.error ? outcome : undefined));
      for (const mount of settled.filter(({ id }) => !live.includes(id))) {
        const mounting = this.#mount(mount).finally(() => this.#mounting.delete(mount.id));
        this.#mounting.set(mount.id, mounting);
      }
    } catch (error) {
      await this.#fail(settled, error);
    }
  }

  async #mount(mount: Mount): Promise<void> {
    const isWanted = (): boolean => !this.#ended && this.#wanted.some(({ id }) => id === mount.id);
    try {
      if (isWanted()) await this.#probe(mount);
      await this.#turns.run(async () => {
        if (isWanted()) await this.guest.mount(this.#specOf(mount));
      });
      await this.#record([mount], () => ({}));
    } catch (error) {
      await this.#fail([mount], error);
    }
  }

  async #fail(mounts: Mount[], error: unknown): Promise<void> {
    // A pause that cuts a call off says nothing about the mount.
    if (hasCode(error, 'wrong_state')) return;
    await this.#record(mounts, () => ({ error: sanitize(messageOf(error), ERROR_MAX_CHARS) }));
  }

  async #record(subjects: Mount[], outcomeOf: (mount: Mount) => Mount['outcome']): Promise<void> {
    if (this.#ended) return;
    const isSubject = (mount: Mount): boolean => subjects.some(({ id }) => id === mount.id);
    await this.#ownership
      .write(({ mounts: before = [] }) => {
        const mounts = before.map((mount) => (isSubject(mount) ? { ...mount, outcome: outcomeOf(mount) } : mount));
        return JSON.stringify(mounts) === JSON.stringify(before) ? undefined : { mounts };
      })
      // The next review finds the same and tries again.
      .catch((error: unknown) => log.warn('could not record a mount', { sandbox_id: this.#ownership.item.id, error }));
  }
}
