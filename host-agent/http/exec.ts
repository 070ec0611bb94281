import { StringDecoder } from 'node:string_decoder';
import { TorporError } from '../../shared/errors.ts';
import { ndjson } from '../../shared/http/answers.ts';
import {
  EXEC_OUTPUT_MAX_BYTES,
  EXEC_TIMEOUT_DEFAULT_MS,
  type ExecFrame,
  type ExecRequest,
  type ExecResponse,
} from '../../shared/wire/exec.ts';
import { newProcessId } from '../guest/client.ts';
import type { OutputBatch, OutputChunk } from '../guest/guest.ts';
import { type Admitted, commandOf } from './admitted.ts';
import { type Broken, brokenBy, follow } from './follow.ts';

/** Long enough for a short command to need one round trip, and short enough for a pause to wait out. */
const FIRST_WAIT_MS = 500;
const NO_EXIT_CODE = -1;

/** A run of a command, as its output and then one ending. */
type Ending = Omit<ExecFrame, 'stdout' | 'stderr' | 'hb'>;
type Event = { chunks: OutputChunk[] } | { ending: Ending };

function endingOf(exit: NonNullable<OutputBatch['exit']>, timeoutMs: number): Ending {
  const timedOut = exit.timedOut && { timed_out: true, error: `The command was killed after ${timeoutMs} ms.` };
  return { exit_code: exit.exitCode ?? NO_EXIT_CODE, signal: exit.signal, ...timedOut };
}

function detached({ broken, paused }: Broken, process_id: string, offset: number): Ending {
  const error = paused ? `${broken} The command lives on: connect to process ${process_id} after ${offset}.` : broken;
  return { exit_code: NO_EXIT_CODE, error, process_id, offset };
}

function outcomeOf({ exit_code, signal, timed_out, process_id }: Ending): string {
  if (process_id) return 'detached';
  if (timed_out) return 'timed out';
  if (signal) return `killed by ${signal}`;
  return exit_code === undefined ? 'did not start' : 'exited';
}

/** Starts the command. What goes wrong before it runs is thrown, or is the ending if the command is at fault. */
async function start(call: Admitted, processId: string, request: ExecRequest): Promise<AsyncIterable<Event> | Event[]> {
  const { visit, signal } = call;
  const startedAt = Date.now();
  const timeoutMs = request.timeout_ms ?? EXEC_TIMEOUT_DEFAULT_MS;
  const stdin = request.open_stdin ? undefined : Buffer.from(request.stdin ?? '');
  const command = { ...(await visit.finish(() => commandOf(call, request))), stdin, timeoutMs };
  const release = visit.hold();
  let recorded = false;
  const finish = (outcome: string, exit_code?: number): void => {
    release();
    const duration_ms = Date.now() - startedAt;
    if (!recorded)
      call.record({ type: 'command', cmd: request.cmd, process_id: processId, outcome, exit_code, duration_ms });
    recorded = true;
  };
  const end = (ending: Ending): Event => {
    finish(outcomeOf(ending), ending.process_id ? undefined : ending.exit_code);
    return { ending };
  };

  let first: OutputBatch;
  try {
    first = await visit.finish(() => visit.guest.exec(processId, command, stdin ? FIRST_WAIT_MS : 0));
  } catch (error) {
    if (error instanceof TorporError && error.details.spawn_failed) return [end({ error: error.message })];
    if (brokenBy(error).paused) return [end(detached(brokenBy(error), processId, 0))];
    finish('failed');
    throw error;
  }
  if (first.exit)
    return [{ chunks: first.chunks }, end(endingOf(first.exit, timeoutMs))].slice(first.chunks.length > 0 ? 0 : 1);

  const onAbandoned = async (): Promise<void> => {
    finish('killed when its client left');
    await visit.guest.release(processId);
    await visit.guest.terminate(processId, 0);
  };
  const batches = follow({ visit, processId, first, after: 0, signal, onAbandoned });
  return (async function* (): AsyncGenerator<Event> {
    let offset = 0;
    for await (const batch of batches) {
      if ('broken' in batch) return yield end(detached(batch, processId, offset));
      offset += batch.chunks.length;
      const ending = batch.exit && end(endingOf(batch.exit, timeoutMs));
      if (batch.chunks.length > 0 || !ending) yield { chunks: batch.chunks };
      if (ending) yield ending;
    }
  })();
}

/** One stream's first `EXEC_OUTPUT_MAX_BYTES`. */
class Collector {
  readonly #decoder = new StringDecoder('utf8');
  #text = '';
  #bytes = 0;

  add(data: Buffer): void {
    const room = EXEC_OUTPUT_MAX_BYTES - this.#bytes;
    if (room > 0) this.#text += this.#decoder.write(data.subarray(0, room));
    this.#bytes += data.length;
  }

  get truncated(): true | undefined {
    return this.#bytes > EXEC_OUTPUT_MAX_BYTES || undefined;
  }

  /** A character that the cut would split is left out whole. */
  end(): string {
    if (!this.truncated) return this.#text + this.#decoder.end();
    return `${this.#text}\n[output truncated: ${EXEC_OUTPUT_MAX_BYTES} of ${this.#bytes} bytes shown]\n`;
  }
}

const streamOf = ({ stream }: OutputChunk): 'stdout' | 'stderr' => (stream === 'stderr' ? 'stderr' : 'stdout');

export async function bufferedExec(call: Admitted, request: ExecRequest): Promise<ExecResponse> {
  const startedAt = performance.now();
  const output = { stdout: new Collector(), stderr: new Collector() };
  for await (const event of await start(call, newProcessId('process'), request)) {
    if ('chunks' in event) {
      for (const chunk of event.chunks) output[streamOf(chunk)].add(chunk.data);
      continue;
    }
    const { process_id, offset, exit_code = NO_EXIT_CODE, ...ending } = event.ending;
    const { stdout, stderr } = output;
    const cuts = { stdout_truncated: stdout.truncated, stderr_truncated: stderr.truncated };
    const result = { stdout: stdout.end(), stderr: stderr.end(), exit_code, ...ending, ...cuts };
    return { result, exec_ms: Math.round(performance.now() - startedAt), process_id, offset };
  }
  throw call.signal.reason;
}

async function* framesOf(events: AsyncIterable<Event> | Event[], binary?: boolean): AsyncGenerator<ExecFrame[]> {
  const decoders = { stdout: new StringDecoder('utf8'), stderr: new StringDecoder('utf8') };
  const frame = (stream: string, text: string): ExecFrame[] => (text ? [{ [stream]: text }] : []);
  for await (const event of events) {
    if ('ending' in event) {
      yield [...Object.entries(decoders).flatMap(([stream, decoder]) => frame(stream, decoder.end())), event.ending];
    } else if (event.chunks.length === 0) {
      yield [{ hb: true }];
    } else if (binary) {
      yield event.chunks.map((chunk) => ({ [`${streamOf(chunk)}_base64`]: chunk.data.toString('base64') }));
    } else {
      yield event.chunks.flatMap((chunk) => frame(streamOf(chunk), decoders[streamOf(chunk)].write(chunk.data)));
    }
  }
}

export async function streamedExec(call: Admitted, request: ExecRequest): Promise<Response> {
  const processId = newProcessId('process');
  return ndjson(framesOf(await start(call, processId, request), request.binary), { 'X-Process-Id': processId });
}
