import { perCore } from '../../shared/system/cores.ts';
import { PAGE_BYTES } from '../../shared/units.ts';
import { MAX_TRANSFER_BYTES } from './protocol.ts';

const MAX_SPARE_BUFFERS = perCore(2, 16, 128);
const spare: Buffer[] = [];

/** Lends a buffer that fits any request or reply. It holds other guests' bytes, so send only what you have filled. */
export async function withBuffer<T>(work: (buffer: Buffer) => Promise<T>): Promise<T> {
  const buffer = spare.pop() ?? Buffer.allocUnsafeSlow(MAX_TRANSFER_BYTES + PAGE_BYTES);
  try {
    return await work(buffer);
  } finally {
    if (spare.length < MAX_SPARE_BUFFERS) spare.push(buffer);
  }
}
