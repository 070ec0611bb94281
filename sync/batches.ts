import { CALL_CHARS_MAX, CALL_ITEMS_MAX } from './protocol.ts';

/** Groups items so that each group fits in one call. An item above `bytesMax` has a group to itself. */
export function* batches<T>(
  items: Iterable<T>,
  sizeOf: (item: T) => { chars: number; bytes: number },
  { bytesMax, itemsMax = CALL_ITEMS_MAX }: { bytesMax: number; itemsMax?: number },
): Generator<T[]> {
  let batch: T[] = [];
  let [chars, bytes] = [0, 0];
  for (const item of items) {
    const size = sizeOf(item);
    const isFull = batch.length >= itemsMax || chars + size.chars > CALL_CHARS_MAX || bytes + size.bytes > bytesMax;
    if (isFull && batch.length > 0) {
      yield batch;
      [batch, chars, bytes] = [[], 0, 0];
    }
    batch.push(item);
    chars += size.chars;
    bytes += size.bytes;
  }
  if (batch.length > 0) yield batch;
}
