// A login shell over a plain connection. Input is frames: a type byte, a 32-bit length and a payload. Output is bare.

import { once } from 'node:events';
import type { Socket } from 'node:net';
import type { Readable } from 'node:stream';
import { sleep } from '../../shared/async.ts';
import { hasCode, messageOf, TorporError } from '../../shared/errors.ts';
import { KIB, SECOND_MS } from '../../shared/units.ts';
import type { GuestAccess } from '../sandbox/gate.ts';
import { type Admitted, commandOf } from './admitted.ts';
import { follow } from './follow.ts';

const [KEYSTROKES, RESIZE] = [0, 1];
const FRAME_HEADER_BYTES = 5;
const PAYLOAD_MAX_BYTES = 64 * KIB;
const SIZE_BYTES = 4;
const FIRST_SIZE = { rows: 24, cols: 80 };

async function* shellFrames(input: Readable): AsyncGenerator<{ type: number; payload: Buffer }> {
  let rest: Buffer = Buffer.alloc(0);
  for await (const chunk of input.iterator({ destroyOnReturn: false })) {
    rest = Buffer.concat([rest, chunk]);
    while (rest.length >= FRAME_HEADER_BYTES) {
      const [type, bytes] = [rest.readUInt8(0), rest.readUInt32BE(1)];
      if (type === RESIZE ? bytes !== SIZE_BYTES : type !== KEYSTROKES || bytes > PAYLOAD_MAX_BYTES) {
        const rule = `type 0 takes up to ${PAYLOAD_MAX_BYTES} bytes, and type 1 takes ${SIZE_BYTES}`;
        throw new TorporError('invalid_request', `A frame has type ${type} and ${bytes} bytes: ${rule}.`);
      }
      const end = FRAME_HEADER_BYTES + bytes;
      if (rest.length < end) break;
      yield { type, payload: rest.subarray(FRAME_HEADER_BYTES, end) };
      rest = rest.subarray(end);
    }
  }
}

async function type(
  { guest, ended }: GuestAccess,
  processId: string,
  client: Socket,
  keystrokes: Buffer,
): Promise<void> {
  while (client.writable && !ended.aborted) {
    try {
      return void (await guest.input(processId, keystrokes));
    } catch (error) {
      // The guest has waited for a program that is not reading yet.
      if (!hasCode(error, 'too_many_requests')) throw error;
      await sleep(SECOND_MS);
    }
  }
}

async function passInput(access: GuestAccess, processId: string, client: Socket): Promise<void> {
  for await (const frame of shellFrames(client)) {
    const { payload } = frame;
    access.ended.throwIfAborted();
    access.touch();
    if (frame.type === KEYSTROKES) await type(access, processId, client, payload);
    else await access.guest.resize(processId, payload.readUInt16BE(0) || 1, payload.readUInt16BE(2) || 1);
  }
}

function hangUp(client: Socket, notice?: string): void {
  if (notice && client.writable) client.write(`\r\n[torpor] ${notice}\r\n`);
  client.resume().destroySoon();
}

async function passOutput({ access, record }: Admitted, processId: string, client: Socket): Promise<void> {
  const { guest } = access;
  const startedAt = Date.now();
  const gone = new AbortController();
  client.once('close', () => gone.abort());
  if (client.destroyed) gone.abort();
  // As when a terminal closes: the shell and its jobs end, and what was started with nohup stays.
  const onAbandoned = (): Promise<unknown> => guest.hangUp(processId);
  let ending: { outcome: string; exit_code?: number } = { outcome: 'disconnected' };
  for await (const batch of follow({
    access,
    processId,
    first: { chunks: [] },
    after: 0,
    signal: gone.signal,
    onAbandoned,
  })) {
    if ('broken' in batch) {
      ending = { outcome: batch.paused ? 'paused' : 'interrupted' };
      hangUp(client, `${batch.broken}${batch.paused ? ` The shell lives on as process ${processId}.` : ''}`);
      break;
    }
    if (batch.chunks.length > 0 && client.writable) {
      access.touch();
      const hasRoom = client.write(Buffer.concat(batch.chunks.map(({ data }) => data)));
      // A client that leaves instead ends the loop.
      if (!hasRoom) await once(client, 'drain', { signal: gone.signal }).catch(() => {});
    }
    if (batch.exit) ending = { outcome: 'exited', exit_code: batch.exit.exitCode ?? undefined };
  }
  hangUp(client);
  record({ type: 'command', cmd: '(shell)', process_id: processId, duration_ms: Date.now() - startedAt, ...ending });
}

/** Starts a shell and, once that has worked, joins it to the connection that `accept` gives. */
export async function serveShell(admitted: Admitted, accept: () => Socket): Promise<void> {
  const { access } = admitted;
  const { process_id } = await access.finish(async () =>
    access.guest.spawn({ ...(await commandOf(admitted, {})), pty: FIRST_SIZE }),
  );
  const client = accept();
  void passOutput(admitted, process_id, client);
  passInput(access, process_id, client).then(
    () => hangUp(client),
    // If the shell has exited or the guest has stopped, the output's side has the last word.
    (error: unknown) => (hasCode(error, 'invalid_request') ? hangUp(client, messageOf(error)) : client.resume()),
  );
}
