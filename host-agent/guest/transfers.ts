// A file moves one block a call, on a link of its own, so the host holds two or three blocks of it at most.
import { Readable } from 'node:stream';
import { TorporError } from '../../shared/errors.ts';
import { BLOCK_BYTES, type Calls, FILE_MAX_BYTES } from '../../shared/protocols/guest/protocol.ts';
import { GIB, MINUTE_MS } from '../../shared/units.ts';
import type { Guest } from './guest.ts';
import { type Link, type LinkPool, malformed } from './link.ts';

/** The last block of an upload waits for all of the file to reach the disk. */
const COMMIT_MS = 10 * MINUTE_MS;

type Target = Calls['upload']['args']['open'];

function tooLarge(): TorporError {
  return new TorporError('too_large', `A file may have at most ${FILE_MAX_BYTES / GIB} GiB.`);
}

export async function upload(pool: LinkPool, target: Target, body: AsyncIterable<Uint8Array>): Promise<number> {
  const link = pool.take();
  try {
    // The link's failure ends the call at once, even while `body` has stalled.
    const bytes = await new Promise<number>((resolve, reject) => {
      link.onFailure = reject;
      sendBlocks(link, target, body, reject).then(resolve, reject);
    });
    pool.giveBack(link);
    return bytes;
  } catch (error) {
    // This is what tells the guest to remove its temporary file.
    link.close();
    throw error;
  }
}

/** Fills one block while the guest writes the other. */
async function sendBlocks(
  link: Link,
  target: Target,
  body: AsyncIterable<Uint8Array>,
  onRefusal: (error: unknown) => void,
): Promise<number> {
  const blocks: Buffer[] = [];
  let sent = 0;
  let filled = 0;
  let total = 0;
  let inFlight: Promise<unknown> | undefined;
  const block = (): Buffer => {
    blocks[sent % 2] ??= Buffer.allocUnsafe(BLOCK_BYTES);
    return blocks[sent % 2] as Buffer;
  };
  const send = async (last: boolean): Promise<void> => {
    await inFlight;
    const options = { body: block().subarray(0, filled), timeoutMs: last ? COMMIT_MS : undefined };
    inFlight = link.call('upload', { open: sent === 0 ? target : undefined, last }, options);
    inFlight.catch(onRefusal);
    sent++;
    filled = 0;
  };
  for await (const chunk of body) {
    total += chunk.length;
    if (total > FILE_MAX_BYTES) throw tooLarge();
    for (let used = 0; used < chunk.length; ) {
      if (filled === BLOCK_BYTES) await send(false);
      const piece = chunk.subarray(used, used + BLOCK_BYTES - filled);
      block().set(piece, filled);
      filled += piece.length;
      used += piece.length;
    }
  }
  await send(true);
  await inFlight;
  return total;
}

export async function download(pool: LinkPool, path: string): ReturnType<Guest['readFile']> {
  const link = pool.take();
  const first = await link.call('download', { path }).catch((error) => {
    pool.giveBack(link);
    throw error;
  });
  const { mode, size } = first.result;
  let received = 0;
  let finished = false;

  const accept = (data: Buffer, last: boolean): void => {
    received += data.length;
    if (size === undefined && received > FILE_MAX_BYTES) throw tooLarge();
    const consistent = size === undefined || (last ? received === size : received < size);
    if (!consistent || (!last && data.length === 0)) throw malformed();
    finished = last;
    if (last) pool.giveBack(link);
    if (data.length > 0) body.push(data);
    if (last) body.push(null);
  };
  const body: Readable = new Readable({
    highWaterMark: BLOCK_BYTES,
    read() {
      link
        .call('downloadMore', {})
        .then((next) => accept(next.body, next.result.last))
        .catch((error) => body.destroy(error));
    },
    destroy(error, done) {
      if (!finished) link.close();
      done(error);
    },
  });
  // It can fail before anyone reads it, and whoever then does gets the error.
  body.on('error', () => {});
  link.onFailure = (reason) => body.destroy(reason);
  try {
    accept(first.body, first.result.last);
  } catch (error) {
    body.destroy();
    throw error;
  }
  return { mode, size, body };
}
