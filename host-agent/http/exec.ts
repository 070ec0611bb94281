import { StringDecoder } from 'node:string_decoder';
import { TorporError } from '../../shared/errors.ts';
import { ndjson, success } from '../../shared/http/answers.ts';
import { newProcessId } from '../../shared/process-ids.ts';
import type { OutputBatch, OutputChunk } from '../../shared/protocols/guest/messages.ts';
import { scaled } from '../../shared/timeouts.ts';
import {
  EXEC_OUTPUT_MAX_BYTES,
  EXEC_REJOIN_MS,
  EXEC_TIMEOUT_DEFAULT_MS,
  type ExecFrame,
  type ExecRequest,
  type ExecResponse,
} from '../../shared/wire/exec.ts';
import { EXEC_STATE_HEADER } from '../../shared/wire/guest-routes.ts';
import { type Admitted, commandOf } from './admitted.ts';
import { type Broken, brokenBy, follow } from './follow.ts';
import { type Exit, RunningCommand } from './running-command.ts';

/** Long enough for a short command to need one round trip, and short enough for a pause to wait out. */
const FIRST_WAIT_MS = 500;
const NO_EXIT_CODE = -1;

type ExecCall = Admitted & { query: { stream?: boolean }; body: ExecRequest };

/** A run of a command, as its output and then one ending. */
type Ending = Omit<ExecFrame, 'stdout' | 'stderr' | 'hb'>;
type Event = { chunks: OutputChunk[] } | { ending: Ending };
type Events = AsyncIterable<Event> | Event[];

const timeoutOf = ({ body }: ExecCall): number => body.timeout_ms ?? EXEC_TIMEOUT_DEFAULT_MS;

function endingOf(call: ExecCall, { exitCode, signal, timedOut, outOfMemory }: Exit): Ending {
  const ending = { exit_code: exitCode ?? NO_EXIT_CODE, signal, out_of_memory: outOfMemory };
  if (timedOut) return { ...ending, timed_out: true, error: `The command was killed after ${timeoutOf(call)} ms.` };
  if (!outOfMemory || exitCode === 0) return ending;
  const victim = signal ? 'The command' : 'A process of the command';
  return { ...ending, error: `${victim} was killed for lack of memory. The sandbox has ${call.item.mem_mib} MiB.` };
}

function detached({ broken, paused }: Broken, process_id: string, offset: number): Ending {
  const error = paused ? `${broken} The command lives on: connect to process ${process_id} after ${offset}.` : broken;
  return { exit_code: NO_EXIT_CODE, error, process_id, offset };
}

function eventsOf(call: ExecCall, processId: string, first: OutputBatch): Events {
  const batches = follow({ visit: call.visit, processId, first, after: 0, signal: call.signal });
  return (async function* (): AsyncGenerator<Event> {
    let offset = 0;
    for await (const batch of batches) {
      if ('broken' in batch) return yield { ending: detached(batch, processId, offset) };
      offset += batch.chunks.length;
      if (batch.chunks.length > 0 || !batch.exit) yield { chunks: batch.chunks };
      if (batch.exit) yield { ending: endingOf(call, batch.exit) };
    }
  })();
}

/** What goes wrong before the command runs is thrown, or is the ending if the command is at fault. */
export async function startCommand(call: ExecCall, processId: string): Promise<Events> {
  const { visit, body } = call;
  const startedAt = Date.now();
  const stdin = body.open_stdin ? undefined : Buffer.from(body.stdin ?? '');
  const command = { ...(await visit.finish(() => commandOf(call, body))), stdin, timeoutMs: timeoutOf(call) };
  visit.ended.throwIfAborted();
  const rejoinMs = call.keyedProcessId ? scaled(EXEC_REJOIN_MS) : 0;
  const running = new RunningCommand(visit, processId, rejoinMs, (outcome, exit) => {
    const ending = { outcome, exit_code: exit && (exit.exitCode ?? NO_EXIT_CODE), duration_ms: Date.now() - startedAt };
    call.record({ type: 'command', cmd: body.cmd, process_id: processId, ...ending });
  });
  try {
    const first = await visit.finish(() => visit.guest.exec(processId, command, stdin ? FIRST_WAIT_MS : 0));
    return eventsOf(call, processId, first);
  } catch (error) {
    const didNotStart = error instanceof TorporError && error.details.spawn_failed;
    running.end(didNotStart ? 'did not start' : 'failed');
    if (didNotStart) return [{ ending: { error: error.message } }];
    if (brokenBy(error).paused) return [{ ending: detached(brokenBy(error), processId, 0) }];
    throw error;
  }
}

/** Follows a command that an earlier attempt started, from the start of its output. */
export async function rejoinCommand(call: ExecCall, processId: string): Promise<Events> {
  const { visit } = call;
  const first = await visit
    .finish(() => visit.guest.read(processId, 0, 0))
    .catch((error: unknown) => {
      if (!(error instanceof TorporError && error.code === 'output_evicted')) throw error;
      const message = `An earlier attempt started the command as process ${processId}. ${error.message}`;
      throw new TorporError(error.code, message, { ...error.details, process_id: processId });
    });
  if (!first.exit && !RunningCommand.find(visit, processId)) {
    // A pause parted it from its first call, and the guest itself reports the exit of such a command.
    new RunningCommand(visit, processId, scaled(EXEC_REJOIN_MS), () => {});
  }
  return eventsOf(call, processId, first);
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

async function resultOf(events: Events, startedAt: number, signal: AbortSignal): Promise<ExecResponse> {
  const output = { stdout: new Collector(), stderr: new Collector() };
  for await (const event of events) {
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
  throw signal.reason;
}

async function* framesOf(events: Events, binary?: boolean): AsyncGenerator<ExecFrame[]> {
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

export async function answerExec(call: ExecCall, begin: typeof startCommand): Promise<Response> {
  const { stream, binary, open_stdin } = call.body;
  const startedAt = performance.now();
  const processId = call.keyedProcessId ?? newProcessId('exec');
  const events = await begin(call, processId);
  const didNotStart = Array.isArray(events) && events.some((event) => 'ending' in event && !event.ending.process_id);
  let response: Response;
  if (call.query.stream || stream || binary || open_stdin) {
    response = ndjson(framesOf(events, binary), { 'X-Process-Id': processId });
  } else {
    const result = await resultOf(events, startedAt, call.signal);
    response = success(result);
    if (result.process_id) response.headers.set(EXEC_STATE_HEADER, 'detached');
  }
  if (didNotStart) response.headers.set(EXEC_STATE_HEADER, 'not-started');
  return response;
}
