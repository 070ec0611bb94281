// Node has zstd only from version 22.15 on, so it comes from an add-on, which works on other threads.

const FRAME_MAGIC = 0xfd2fb528;
/** A block grows to 128 KiB at most, so this many bound the output at 8 MiB. Our frames have a handful. */
const MAX_BLOCKS = 64;
const RLE_BLOCK = 1;

/** Walks the block headers (RFC 8878), to bound a decoder that has no output limit of its own. */
function checkSingleSmallFrame(stored: Buffer): void {
  if (stored.readUInt32LE(0) !== FRAME_MAGIC) throw new Error('not a zstd frame');
  const flags = stored.readUInt8(4);
  const singleSegment = (flags >> 5) & 1;
  const sizeFieldBytes = flags >> 6 === 0 ? singleSegment : 1 << (flags >> 6);
  const dictionaryFieldBytes = (1 << (flags & 3)) >> 1;
  const trailerBytes = flags & 4;
  let at = 5 + (1 - singleSegment) + dictionaryFieldBytes + sizeFieldBytes;
  for (let blocks = 0; blocks < MAX_BLOCKS; blocks++) {
    const header = stored.readUIntLE(at, 3);
    at += 3 + (((header >> 1) & 3) === RLE_BLOCK ? 1 : header >> 3);
    if ((header & 1) === 0) continue;
    if (at + trailerBytes === stored.length) return;
    break;
  }
  throw new Error('not a single zstd frame of a few blocks');
}

let loading: Promise<{ default: typeof import('@mongodb-js/zstd') }> | undefined;

/** Loaded on first use, since most Lambda functions share the collector's bundle but do not have the add-on. */
async function addon(): Promise<typeof import('@mongodb-js/zstd')> {
  loading ??= import('@mongodb-js/zstd');
  return (await loading).default;
}

export async function compress(raw: Buffer): Promise<Buffer> {
  return (await addon()).compress(raw);
}

/** Throws rather than allocate more than 8 MiB. */
export async function decompress(stored: Buffer): Promise<Buffer> {
  checkSingleSmallFrame(stored);
  return (await addon()).decompress(stored);
}
