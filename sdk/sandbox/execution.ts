import { KIB, MIB, SECOND_MS } from '../../shared/units.ts';
import type { ExecFrame } from '../../shared/wire/exec.ts';
import { ApiError, CommandError, ConnectionError, TorporError } from '../errors.ts';
import { framesIn } from '../http/body.ts';
import { concatBytes, fromBase64, piecesOf, utf8Decoder } from '../http/bytes.ts';
import { idempotentBody } from '../http/call.ts';
import { onAbort, unlessAborted } from '../http/wait.ts';
import type {
  Command,
  Content,
  ExecOptions,
  ExecResult,
  Exit,
  Output,
  ResultOptions,
  SignalName,
  StreamOptions,
} from '../types.ts';
import { commandFields, type SandboxApi } from './api.ts';
import { follow, NO_EXIT_CODE, OutputDecoder } from './output.ts';
import { Process } from './process.ts';

/** Even if every character needs six bytes in JSON, this much fits in the request that starts the command. */
const INLINE_STDIN_MAX_CHARS = 16 * KIB;
const OUTPUT_DEFAULT_MAX_BYTES = 16 * MIB;
/** How long a command that is given up while it starts is waited for, to learn which process to kill. */
const START_WAIT_MS = 3 * SECOND_MS;
/** A kill that takes longer is left to the server, which ends a command that nobody follows. */
const KILL_WAIT_MS = 10 * SECOND_MS;

/** Adds the `error` sentence, which the exit frame of a reconnected stream lacks. */
function explained(exit: Exit): Exit {
  if (exit.timed_out) return { ...exit, error: 'The command was killed when its time ran out.' };
  return exit.out_of_memory && exit.exit_code !== 0 ? { ...exit, error: 'The command ran out of memory.' } : exit;
}

/** For `catch`: a command may exit, or close its stdin, whenever it likes. One that could not start has no record. */
function unlessExited(error: unknown): void {
  if (!(error instanceof ApiError && (error.code === 'conflict' || error.code === 'not_found'))) throw error;
}

/** Keeps the first `maxBytes` of a stream. */
class CappedBuffer {
  readonly #pieces: Uint8Array[] = [];
  #room: number;

  constructor(maxBytes: number) {
    this.#room = maxBytes;
  }

  add(data: Uint8Array): void {
    if (this.#room > 0) this.#pieces.push(data.subarray(0, this.#room));
    this.#room -= data.length;
  }

  get truncated(): true | undefined {
    return this.#room < 0 || undefined;
  }

  /** A character that the cut would split is left out whole. */
  get text(): string {
    return utf8Decoder().decode(concatBytes(this.#pieces), { stream: this.#room < 0 });
  }
}

/** A running command and its output, which can be read once. Leaving the loop, or an abort, kills the command. */
export class Execution implements AsyncIterable<Output> {
  /** How it ended, once its output has been read to the end. */
  exit: Exit | undefined;
  readonly #api: SandboxApi;
  readonly #options: StreamOptions;
  readonly #stop = new AbortController();
  readonly #unlisten: () => void;
  readonly #started: Promise<{ response: Response; process: Process }>;
  readonly #output: AsyncGenerator<Output>;
  #abandoning: Promise<void> | undefined;

  constructor(api: SandboxApi, command: Command, options: StreamOptions) {
    this.#api = api;
    this.#options = options;
    this.#unlisten = onAbort(options.signal, () => this.#stop.abort(options.signal?.reason));
    this.#started = this.#start(command);
    // A failure to start is thrown to whoever reads the output.
    this.#started.catch(() => {});
    this.#output = this.#read();
    onAbort(this.#stop.signal, () => void this.#abandon());
  }

  [Symbol.asyncIterator](): AsyncGenerator<Output> {
    return this.#output;
  }

  /** Waits for the end, and drops the output that has not been read. */
  async wait(): Promise<Exit> {
    while (!(await this.#output.next()).done);
    if (!this.exit) throw new TorporError('conflict', 'The command was given up before it ended.');
    return this.exit;
  }

  /** Waits for the end, and gives the output that has not been read, as `exec` does. */
  async result(options: ResultOptions = {}): Promise<ExecResult> {
    const { check, maxOutputBytes = OUTPUT_DEFAULT_MAX_BYTES, onStdout, onStderr } = options;
    const [stdout, stderr] = [new CappedBuffer(maxOutputBytes), new CappedBuffer(maxOutputBytes)];
    for await (const { stream, data, text } of this) {
      (stream === 'stderr' ? stderr : stdout).add(data);
      if (text) (stream === 'stderr' ? onStderr : onStdout)?.(text);
    }
    const cuts = { stdout_truncated: stdout.truncated, stderr_truncated: stderr.truncated };
    const fields = Object.entries({ stdout: stdout.text, stderr: stderr.text, ...(await this.wait()), ...cuts });
    const result = Object.fromEntries(fields.filter(([, value]) => value !== undefined)) as ExecResult;
    if (check && (result.exit_code !== 0 || result.timed_out)) throw new CommandError(result);
    return result;
  }

  /** Sends a signal to its process group. Nothing happens if it has ended. */
  async kill(name: SignalName = 'SIGTERM'): Promise<void> {
    const { process } = await unlessAborted(this.#started, this.#options.signal);
    if (!this.exit) await process.kill(name).catch(unlessExited);
  }

  async #start(command: Command): Promise<{ response: Response; process: Process }> {
    const { stdin = '', signal: _signal, onPause: _onPause, onWait: _onWait, ...fields } = this.#options;
    const { signal } = this.#stop;
    const isInline = typeof stdin === 'string' && stdin.length <= INLINE_STDIN_MAX_CHARS;
    if (!isInline && fields.idempotencyKey !== undefined) {
      const why = 'A repeat could not tell how much of a stream the command has had.';
      throw new TorporError(
        'invalid_request',
        `With an idempotencyKey, stdin must be text of at most ${INLINE_STDIN_MAX_CHARS} characters. ${why}`,
      );
    }
    signal.throwIfAborted();
    const request = {
      ...fields,
      ...commandFields(command),
      binary: true,
      ...(isInline ? { stdin } : { open_stdin: true }),
    };
    const starting = new AbortController();
    let timer: ReturnType<typeof setTimeout> | undefined;
    const unlisten = onAbort(signal, () => {
      timer = setTimeout(() => starting.abort(signal.reason), START_WAIT_MS);
    });
    const call = { ...idempotentBody({ ...request, signal: starting.signal }), stopRetrying: signal };
    const response = await this.#api.open('POST /v1/sandboxes/{id}/exec', call).finally(() => {
      unlisten();
      clearTimeout(timer);
    });
    // Before anybody reads, an abort has to close the connection too. Afterwards the reader does that.
    onAbort(signal, () => void response.body?.cancel().catch(() => {}));
    const process = new Process(this.#api, response.headers.get('x-process-id') ?? '');
    if (!isInline) this.#feed(process, stdin).catch((error: unknown) => this.#stop.abort(error));
    return { response, process };
  }

  async #feed(process: Process, stdin: Content): Promise<void> {
    const { signal } = this.#stop;
    try {
      for await (const piece of piecesOf(stdin, signal)) await process.write(piece, { signal });
      await process.closeStdin({ signal });
    } catch (error) {
      unlessExited(error);
    }
  }

  /** The server lets a command outlive its connection for a while, so closing that is not enough to kill it. */
  #abandon(): Promise<void> {
    const kill = async (signal: AbortSignal): Promise<void> => {
      const { process } = await this.#started;
      // A paused sandbox is not woken for this, and the command's own timeout ends it later.
      if (this.exit || (await this.#api.refresh(signal)).status !== 'running') return;
      // If the command has already exited, its background processes are left running.
      if (!(await process.describe({ signal })).leader_exited) await process.terminate({ grace_ms: 0, signal });
    };
    const limit = new AbortController();
    const timer = setTimeout(() => limit.abort(), KILL_WAIT_MS);
    this.#abandoning ??= kill(limit.signal).catch(() => {});
    return this.#abandoning.finally(() => clearTimeout(timer));
  }

  async *#read(): AsyncGenerator<Output> {
    const texts = new OutputDecoder();
    try {
      for await (const { stream, data } of this.#pieces()) yield texts.add({ stream, data });
    } finally {
      this.#unlisten();
      this.#stop.abort();
      await this.#abandon();
    }
  }

  async *#pieces(): AsyncGenerator<Omit<Output, 'text'>> {
    const { response, process } = await this.#started;
    const { signal } = this.#stop;
    let last: ExecFrame | undefined;
    let after = 0;
    try {
      for await (const frame of framesIn<ExecFrame>(response, signal)) {
        const { stdout_base64: stdout, stderr_base64: stderr } = frame;
        if (frame.exit_code !== undefined || frame.error !== undefined) last = frame;
        if (stdout === undefined && stderr === undefined) continue;
        after++;
        yield { stream: stdout === undefined ? 'stderr' : 'stdout', data: fromBase64(stdout ?? stderr ?? '') };
      }
    } catch (error) {
      if (!(error instanceof ConnectionError)) throw error;
    }
    if (last && !last.process_id) {
      const { exit_code = NO_EXIT_CODE, signal, timed_out, out_of_memory, error } = last;
      this.exit = { exit_code, signal, timed_out, out_of_memory, error };
      return;
    }
    if (!process.id) throw new ConnectionError('The connection ended before the command did.');

    // The connection was broken by a pause, a host agent's restart or the network, and the command is still running.
    this.exit = explained(yield* follow(this.#api, process.id, { ...this.#options, signal, after, broken: true }));
  }
}

export function runToEnd(api: SandboxApi, command: Command, options: ExecOptions): Promise<ExecResult> {
  const { check, maxOutputBytes, onStdout, onStderr, ...rest } = options;
  return new Execution(api, command, rest).result({ check, maxOutputBytes, onStdout, onStderr });
}
