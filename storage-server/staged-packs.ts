import { subtle } from 'node:crypto';
import { mkdir, readFile, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { mapLimit } from '../shared/async.ts';
import { messageOf, TorporError } from '../shared/errors.ts';
import type { PackRef } from '../shared/snapshots/keys.ts';
import { snapshotIdOf } from '../shared/snapshots/ref.ts';
import { unlessAbsent } from '../shared/system/local-file.ts';

/** Each is in memory while it is sent. */
const SENT_AT_ONCE = 3;

const digestOf = async (bytes: Buffer): Promise<Buffer> => Buffer.from(await subtle.digest('SHA-256', bytes));

/** One snapshot's packs, in a folder of their own until they are sent. They are not synced, and no later server reads them. */
export class StagedPacks {
  readonly #dir: string;
  readonly #unsent = new Map<PackRef, Buffer>();

  constructor(dir: string) {
    this.#dir = dir;
  }

  async add(pack: PackRef, bytes: Buffer): Promise<void> {
    try {
      await mkdir(this.#dir, { recursive: true, mode: 0o700 });
      const [digest] = await Promise.all([digestOf(bytes), writeFile(this.#pathOf(pack), bytes, { mode: 0o600 })]);
      this.#unsent.set(pack, digest);
    } catch (cause) {
      throw new TorporError('unavailable', `Could not stage pack ${pack}: ${messageOf(cause)}`, {}, { cause });
    }
  }

  /** After a failure, the next call goes on with those that are left. */
  async send(put: (pack: PackRef, bytes: Buffer) => Promise<void>): Promise<void> {
    await mapLimit([...this.#unsent], SENT_AT_ONCE, async ([pack, digest]) => {
      const bytes = await unlessAbsent(readFile(this.#pathOf(pack)));
      // A write-back that failed leaves other bytes in the file, with no error.
      if (!bytes || !digest.equals(await digestOf(bytes))) {
        throw new TorporError('not_found', `The host's disk has lost the staged pack ${pack}.`);
      }
      await put(pack, bytes);
      this.#unsent.delete(pack);
    });
  }

  remove(): Promise<void> {
    return rm(this.#dir, { recursive: true, force: true });
  }

  #pathOf(pack: PackRef): string {
    return join(this.#dir, snapshotIdOf(pack));
  }
}
