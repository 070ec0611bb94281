import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { TorporError } from '../../errors.ts';
import type { PageRange } from '../../snapshots/page-set.ts';
import type { SnapshotRef } from '../../snapshots/ref.ts';
import { replaceFile, unlessAbsent } from '../../system/local-file.ts';
import type { AttachRequest, FreeSpace } from './storage.ts';

const VERSION = 1;
export const RECORD_FILE = 'volume.json';

export type Cold = NonNullable<AttachRequest['cold']>;

export interface CaptureRecord {
  id: number;
  /** The newest disk layer that it includes. */
  lastLayer: number;
  memoryPages: PageRange[];
  /** Its disk pages were free at the freeze. */
  free?: FreeSpace;
}

/** What a new server needs to take over a volume. Disk layers are found by their file names. */
export interface VolumeRecord {
  committed: SnapshotRef;
  /** Layers up to this one are part of `committed`. */
  committedLayer: number;
  diskBytes: number;
  /** Set while the memory of `committed` does not count. */
  cold?: Cold;
  /** The sealed captures whose files are durable, oldest first. */
  captures: CaptureRecord[];
  nextCaptureId: number;
  /** The bases and assets that the volume reads. Without this field, it may read any. */
  sharedLineages?: string[];
}

/** Has a folder for each volume of the storage server that works in `storageDir`. */
export function volumesFolder(storageDir: string): string {
  return join(storageDir, 'volumes');
}

export function writeRecord(dir: string, record: VolumeRecord): Promise<void> {
  return replaceFile(join(dir, RECORD_FILE), JSON.stringify({ version: VERSION, ...record }));
}

export async function readRecord(dir: string): Promise<VolumeRecord | undefined> {
  const path = join(dir, RECORD_FILE);
  const text = await unlessAbsent(readFile(path, 'utf8'));
  if (text === undefined) return undefined;
  let stored: VolumeRecord & { version: number };
  try {
    stored = JSON.parse(text);
  } catch (cause) {
    throw new TorporError('snapshot_damaged', `${path} is damaged.`, {}, { cause });
  }
  const { version, ...record } = stored;
  if (version === VERSION) return record;
  throw new TorporError('incompatible_snapshot', `${path} has version ${version}, and this Torpor reads ${VERSION}.`);
}
