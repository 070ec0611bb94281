import type { Transfer, TransferOptions } from '../types.ts';

const SKIPPED_NAMED_MAX = 100;

/** Counts what a copy has carried and left out. */
export class TransferCounter {
  readonly result: Transfer = { files: 0, bytes: 0, skipped_count: 0, skipped: [] };
  readonly #onProgress: TransferOptions['onProgress'];

  constructor(onProgress?: TransferOptions['onProgress']) {
    this.#onProgress = onProgress;
  }

  /** Passes on one file's bytes. */
  async *file(pieces: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    for await (const piece of pieces) {
      this.result.bytes += piece.length;
      this.#report();
      yield piece;
    }
    this.result.files++;
    this.#report();
  }

  skip(path: string, reason: string): void {
    if (this.result.skipped_count++ < SKIPPED_NAMED_MAX) this.result.skipped.push({ path, reason });
  }

  #report(): void {
    const { files, bytes, skipped_count } = this.result;
    this.#onProgress?.({ files, bytes, skipped_count });
  }
}
