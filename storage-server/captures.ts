import { stat } from 'node:fs/promises';
import { join } from 'node:path';
import { TorporError } from '../shared/errors.ts';
import type { Capture } from '../shared/protocols/storage/storage.ts';
import type { CaptureRecord } from '../shared/protocols/storage/volume-record.ts';
import { type PageRange, PageSet, pagesOf } from '../shared/snapshots/page-set.ts';
import { type ImageChange, padded } from '../shared/snapshots/snapshot-writer.ts';
import { LocalFile, namesIn, removeFile, unlessAbsent } from '../shared/system/local-file.ts';
import { type ByteRange, MIB, PAGE_BYTES } from '../shared/units.ts';
import type { Overlay } from './layer.ts';

const MAX_STATE_BYTES = 64 * MIB;
const CAPTURE_FILE = /^capture-(\d+)\./;

export function capturePaths(dir: string, id: number): Capture {
  return { id, memoryPath: join(dir, `capture-${id}.memory`), statePath: join(dir, `capture-${id}.state`) };
}

export async function removeCaptureFiles(dir: string, matches: (id: number) => boolean): Promise<void> {
  for (const name of await namesIn(dir)) {
    const id = CAPTURE_FILE.exec(name)?.[1];
    if (id !== undefined && matches(Number(id))) await removeFile(join(dir, name));
  }
}

/** Checks what a VMM has saved, and gives its memory ranges as pages. */
export async function checkSaved(capture: Capture, ranges: ByteRange[], memoryBytes: number): Promise<PageRange[]> {
  const [memory, state] = await Promise.all(
    [capture.memoryPath, capture.statePath].map((path) => unlessAbsent(stat(path))),
  );
  if (!state || state.size === 0 || state.size > MAX_STATE_BYTES) {
    throw new TorporError('invalid_request', `Capture ${capture.id} needs device state of at most 64 MiB.`);
  }
  const limit = Math.min(memoryBytes, memory?.size ?? 0);
  for (const [start, end] of ranges) {
    if (!(start % PAGE_BYTES === 0 && end % PAGE_BYTES === 0 && start >= 0 && start <= end && end <= limit)) {
      throw new TorporError('invalid_request', `Bytes ${start} to ${end} are not whole pages of the saved memory.`);
    }
  }
  return ranges.map(pagesOf);
}

/** A capture that is complete on this host and not yet part of a committed snapshot. It overlays the saved memory. */
export class SealedCapture implements Overlay {
  readonly record: CaptureRecord;
  readonly pages: PageSet;
  readonly file: LocalFile;
  readonly state: LocalFile;
  /** Whether it would survive a power cut. */
  isDurable = false;

  constructor(dir: string, record: CaptureRecord) {
    const { memoryPath, statePath } = capturePaths(dir, record.id);
    this.record = record;
    this.pages = PageSet.of(record.memoryPages);
    this.file = new LocalFile(memoryPath);
    this.state = new LocalFile(statePath);
  }

  /** Device state is small, and is stored whole each time. */
  async stateChange(): Promise<ImageChange> {
    const bytes = (await stat(this.state.path)).size;
    const read = padded((offset, into) => this.state.read(offset, into), bytes);
    return { name: 'state', bytes, pages: PageSet.of([pagesOf([0, bytes])]), read, workingSet: [] };
  }

  async sync(): Promise<void> {
    await Promise.all([this.state.sync(), this.pages.blocks.size > 0 && this.file.sync()]);
  }

  async close(): Promise<void> {
    await Promise.all([this.file.close(), this.state.close()]);
  }
}
