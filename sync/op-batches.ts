// Divides one side's ops into batches. Each batch ends with a commit, which has to fit in one call and waits for the disk.
import { MIB } from '../shared/units.ts';
import type { Op } from './ops.ts';
import { parentOf } from './paths.ts';
import { CALL_CHARS_MAX, CALL_ITEMS_MAX } from './protocol.ts';

/** After a broken connection at most this much is sent again, unless a single file is larger. */
const BATCH_BYTES = 64 * MIB;
/** A batch of small files takes this many blocks of the disk, which is as much again. */
export const BATCH_OPS_MAX = 16_384;

export function sizeOf(op: Op): { chars: number; bytes: number } {
  const entry = op.do === 'put' ? op.entry : undefined;
  const from = op.do === 'put' ? op.from : undefined;
  const texts = [op.path, op.path, from?.path, ...[entry, op.old].map((each) => each?.kind === 'link' && each.target)];
  return { chars: texts.join('').length, bytes: entry?.kind === 'file' && !from ? entry.size : 0 };
}

class Batch {
  readonly ops: Op[] = [];
  readonly #newFolders = new Set<string>();
  #bytes = 0;
  #commitItems = 0;
  #commitChars = 0;

  /** Says whether there was room for it. An empty batch has room for any op. */
  add(op: Op): boolean {
    const { chars, bytes } = sizeOf(op);
    const isInCommit = !this.#ridesAlong(op);
    const fitsCommit = this.#commitItems < CALL_ITEMS_MAX && this.#commitChars + chars <= CALL_CHARS_MAX;
    const fits = this.ops.length < BATCH_OPS_MAX && this.#bytes + bytes <= BATCH_BYTES && (fitsCommit || !isInCommit);
    if (!fits && this.ops.length > 0) return false;
    this.ops.push(op);
    this.#bytes += bytes;
    if (isInCommit) {
      this.#commitItems++;
      this.#commitChars += chars;
    }
    if (op.do === 'put' && op.entry.kind === 'folder') this.#newFolders.add(op.path);
    return true;
  }

  /** What is complete once it has been staged in a new folder goes into place with that folder, and needs no step. */
  #ridesAlong(op: Op): boolean {
    return op.do === 'put' && !op.from && op.time?.isKept !== false && this.#newFolders.has(parentOf(op.path));
  }
}

export function* batchesOf(ops: Op[]): Generator<Op[]> {
  let batch = new Batch();
  for (const op of ops) {
    if (batch.add(op)) continue;
    yield batch.ops;
    batch = new Batch();
    batch.add(op);
  }
  if (batch.ops.length > 0) yield batch.ops;
}
