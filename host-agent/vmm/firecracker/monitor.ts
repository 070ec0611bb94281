// Firecracker clears its dirty bitmap with each snapshot. So a diff is whole only if the one before it reached the
// caller. Whenever that is in doubt, the next save gives every page that differs from what the VM started on.
import { chown, copyFile, open, rename, rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { isErrno } from '../../../shared/errors.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { type ByteRange, GIB, PAGE_BYTES, SECOND_MS } from '../../../shared/units.ts';
import { copyRanges, createOwnedFile, dataRanges } from '../../system/sparse-file.ts';
import { MAX_STATE_BYTES, type Monitor, REQUEST_TIMEOUT_MS } from '../backend.ts';
import type { SaveTarget } from '../driver.ts';
import { savePrivatePages } from '../guest-memory.ts';
import type { Jail } from '../jail.ts';
import type { VmRecord } from '../jail-record.ts';
import { callApi } from './api.ts';
import { CHROOT, saveDir } from './jailer.ts';

export const DISK_ID = 'disk';

/** Firecracker syncs the memory that it writes. This allows for a disk that takes 35 MiB a second. */
const SAVE_MS_PER_GIB = scaled(30 * SECOND_MS);

type Guest = Pick<VmRecord, 'memoryBytes' | 'origin'>;

export class FirecrackerMonitor implements Monitor {
  readonly #jail: Jail;
  readonly #guest: Guest;
  #bitmapIsWhole: boolean;

  /** The last host agent of an `adopted` VM may have died before it stored a diff. */
  constructor(jail: Jail, guest: Guest, { adopted }: { adopted: boolean }) {
    this.#jail = jail;
    this.#guest = guest;
    this.#bitmapIsWhole = !adopted;
  }

  stop(): Promise<void> {
    return callApi(this.#jail, 'PATCH', '/vm', { state: 'Paused' });
  }

  start(): Promise<void> {
    return callApi(this.#jail, 'PATCH', '/vm', { state: 'Resumed' });
  }

  async save(target: SaveTarget): Promise<ByteRange[]> {
    const { memoryBytes, origin } = this.#guest;
    const memoryPath = await this.#freshFile('memory', memoryBytes);
    const statePath = await this.#freshFile('state', 0);
    // A hole means unchanged. Larger blocks, as on ZFS, would pass the zeros beside a changed page off as data.
    const useDiff = this.#bitmapIsWhole && (await stat(memoryPath)).blksize <= PAGE_BYTES;
    this.#bitmapIsWhole = false;
    try {
      await this.#snapshot(useDiff || origin === 'restore' ? 'Diff' : 'Full');
      if ((await stat(statePath)).size > MAX_STATE_BYTES) throw new Error("Firecracker's device state is too large.");
      await copyFile(statePath, target.statePath);
      if (useDiff || origin === 'boot') return await moveSparseFile(memoryPath, target.memoryPath, memoryBytes);
      return await savePrivatePages(this.#jail.pid, memoryBytes, target.memoryPath);
    } finally {
      await rm(memoryPath, { force: true });
    }
  }

  confirmSave(): void {
    this.#bitmapIsWhole = true;
  }

  /** Firecracker reopens the file, takes its size and interrupts the guest. */
  growDisk(): Promise<void> {
    return callApi(this.#jail, 'PATCH', `/drives/${DISK_ID}`, { drive_id: DISK_ID, path_on_host: CHROOT.disk });
  }

  /** No connection outlives its call. */
  close(): void {}

  async #freshFile(name: string, bytes: number): Promise<string> {
    const path = join(saveDir(this.#jail), name);
    await rm(path, { force: true });
    await createOwnedFile(path, this.#jail.uid, bytes);
    return path;
  }

  #snapshot(type: 'Diff' | 'Full'): Promise<void> {
    const paths = { mem_file_path: `${CHROOT.saveDir}/memory`, snapshot_path: `${CHROOT.saveDir}/state` };
    const timeoutMs = REQUEST_TIMEOUT_MS + Math.ceil(this.#guest.memoryBytes / GIB) * SAVE_MS_PER_GIB;
    return callApi(this.#jail, 'PUT', '/snapshot/create', { snapshot_type: type, ...paths }, timeoutMs);
  }
}

/** Gives the ranges that hold data. */
async function moveSparseFile(from: string, to: string, bytes: number): Promise<ByteRange[]> {
  await chown(from, 0, 0);
  const ranges = await dataRanges(from);
  if ((ranges.at(-1)?.[1] ?? 0) > bytes) throw new Error('Firecracker saved more memory than the guest has.');
  try {
    await rename(from, to);
  } catch (error) {
    if (!isErrno(error, 'EXDEV')) throw error;
    const target = await open(to, 'w', 0o600);
    try {
      await target.truncate(bytes);
      await copyRanges(from, 0, target, ranges);
    } finally {
      await target.close();
    }
  }
  return ranges;
}
