// A file moves one block per call, on a connection of its own, so the host holds at most two or three blocks of it.
import { Readable } from 'node:stream';
import { TorporError } from '../../shared/errors.ts';
import { BLOCK_BYTES, type Calls, FILE_MAX_BYTES } from '../../shared/protocols/guest/protocol.ts';
import { GIB, MINUTE_MS } from '../../shared/units.ts';
import { type AgentConnection, type ConnectionPool, malformed } from './connection.ts';
import type { Guest } from './guest.ts';

/** The last block of an upload waits for all of the file to reach the disk. */
const COMMIT_MS = 10 * MINUTE_MS;

type Target = Calls['upload']['args']['open'];

function tooLarge(): TorporError {
  return new TorporError('too_large', `A file may have at most ${FILE_MAX_BYTES / GIB} GiB.`);
}

export async function upload(pool: ConnectionPool, target: Target, body: AsyncIterable<Uint8Array>): Promise<number> {
  const connection = pool.take();
  try {
    // A failure of the connection ends the call at once, even while `body` has stalled.
    const bytes = await new Promise<number>((resolve, reject) => {
      connection.onFailure = reject;
      sendBlocks(connection, target, body, reject).then(resolve, reject);
    });
    pool.release(connection);
    return bytes;
  } catch (error) {
    // This is what tells the guest to remove its temporary file.
    connection.close();
    throw error;
  }
}

/** Fills one block while the guest writes the other. */
async function sendBlocks(
  connection: AgentConnection,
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
    inFlight = connection.call('upload', { open: sent === 0 ? target : undefined, last }, options);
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

export async function download(pool: ConnectionPool, path: string): ReturnType<Guest['readFile']> {
  const connection = pool.take();
  const first = await connection.call('download', { path }).catch((error) => {
    pool.release(connection);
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
    if (last) pool.release(connection);
    if (data.length > 0) body.push(data);
    if (last) body.push(null);
  };
  const body: Readable = new Readable({
    highWaterMark: BLOCK_BYTES,
    read() {
      connection
        .call('downloadMore', {})
        .then((next) => accept(next.body, next.result.last))
        .catch((error) => body.destroy(error));
    },
    destroy(error, done) {
      if (!finished) connection.close();
      done(error);
    },
  });
  // It can fail before anyone reads it, and whoever then does gets the error.
  body.on('error', () => {});
  connection.onFailure = (reason) => body.destroy(reason);
  try {
    accept(first.body, first.result.last);
  } catch (error) {
    body.destroy();
    throw error;
  }
  return { mode, size, body };
}
