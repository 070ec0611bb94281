import { createHash } from 'node:crypto';
import { open } from 'node:fs/promises';
import { MIB, PAGE_BYTES } from '../../shared/units.ts';
import { nextData } from '../system/sparse-file.ts';

/** Files up to this size get their plain SHA-256. Only the root disk is larger. */
const PLAIN_HASH_MAX_BYTES = 1024 * MIB;
const ZERO_PAGE = Buffer.alloc(PAGE_BYTES);

export function sha256Hex(data: string | Buffer): string {
  return createHash('sha256').update(data).digest('hex');
}

function nextDataPage(fd: number, from: number): number | undefined {
  const offset = nextData(fd, from);
  return offset && offset - (offset % PAGE_BYTES);
}

/**
 * A file's SHA-256. For a large one it covers the size, and the offset and data of each page that is not all zeros,
 * so that holes cost nothing and do not change the result.
 */
export async function hashSparseFile(path: string): Promise<string> {
  const file = await open(path);
  try {
    const { size } = await file.stat();
    const sparse = size > PLAIN_HASH_MAX_BYTES;
    const hash = createHash('sha256').update(sparse ? `${size}\n` : '');
    const buffer = Buffer.allocUnsafe(MIB);
    for (let offset = 0; offset < size; offset += buffer.length) {
      if (sparse) offset = nextDataPage(file.fd, offset) ?? size;
      const data = buffer.subarray(0, (await file.read(buffer, 0, buffer.length, offset)).bytesRead);
      for (let at = 0; at < data.length; at += PAGE_BYTES) {
        const page = data.subarray(at, at + PAGE_BYTES);
        if (!sparse) hash.update(page);
        else if (!page.equals(ZERO_PAGE.subarray(0, page.length))) hash.update(`${offset + at}\n`).update(page);
      }
    }
    return hash.digest('hex');
  } finally {
    await file.close();
  }
}
