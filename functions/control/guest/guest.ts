import type { IncomingMessage } from 'node:http';
import type { Socket } from 'node:net';
import { json } from 'node:stream/consumers';
import type { OutputChunk } from '../../../shared/protocols/guest/messages.ts';
import {
  type Args,
  type CallName,
  FILE_MODE_HEADER,
  type JsonCalls,
  type OutputCalls,
  type Result,
  type TunnelCalls,
} from '../../../shared/protocols/host/calls.ts';
import { type CopyFrame, decodeFrames, type OutputFrame } from '../../../shared/protocols/host/frames.ts';
import type { Caller } from '../caller.ts';
import type { Attempt } from '../idempotency/attempt.ts';
import { callHost, connectionBroke, HostRefusal, tunnelToHost, type Upload, VersionMismatch } from './host-call.ts';
import type { Output } from './output.ts';
import { whenRunning } from './reach-guest.ts';

interface Answer {
  response: IncomingMessage;
  hostId: string;
}

/** An answer's frames, up to the one that `isLast`. An answer that ends before that has broken. */
async function* framesOf<Header>(
  { response, hostId }: Answer,
  isLast: (header: Header) => boolean,
): AsyncGenerator<[Header, Buffer][]> {
  let isWhole = false;
  let cause: unknown;
  try {
    for await (const frames of decodeFrames<Header>(response)) {
      isWhole = frames.some(([header]) => isLast(header));
      yield frames;
    }
  } catch (error) {
    cause = error;
  }
  if (!isWhole) throw connectionBroke(hostId, cause);
}

async function* outputOf(answer: Answer): AsyncGenerator<Output> {
  for await (const frames of framesOf<OutputFrame>(answer, ({ end }) => end !== undefined)) {
    const chunks = frames.flatMap(([header, body]) => {
      let at = 0;
      return header.chunks.map(([seq, stream, bytes]): OutputChunk => {
        at += bytes;
        return { seq, stream, data: body.subarray(at - bytes, at) };
      });
    });
    const [last] = frames.at(-1) as [OutputFrame, Buffer];
    yield { ...last, chunks };
  }
}

async function* copyFramesOf(answer: Answer): AsyncGenerator<CopyFrame> {
  for await (const frames of framesOf<CopyFrame>(answer, (frame) => !('progress' in frame))) {
    yield* frames.map(([frame]) => frame);
  }
}

/**
 * The calls into one sandbox, for every front and worker. Each wakes the sandbox if it may, and follows it if it moves.
 * A refusal is thrown. A stream is read only as fast as it is used, and throws `host_unreachable` if it breaks.
 */
export class Guest {
  readonly id: string;
  readonly #caller: Caller;

  constructor(caller: Caller, id: string) {
    this.#caller = caller;
    this.id = id;
  }

  call<Name extends keyof JsonCalls>(name: Name, args: Args<Name>): Promise<Result<Name>> {
    return this.#result(name, args);
  }

  /** Its last item has the ending. Read it to the end: leaving earlier is leaving the command. */
  async output<Name extends keyof OutputCalls>(name: Name, args: Args<Name>): Promise<AsyncGenerator<Output>> {
    return outputOf(await this.#send(name, args));
  }

  writeFile(args: Args<'writeFile'>, upload: Upload): Promise<Result<'writeFile'>> {
    return this.#result('writeFile', args, upload);
  }

  /** `size` is absent for files such as those in `/proc`. The body fails instead of ending short. */
  async readFile(path: string): Promise<{ mode: number; size?: number; body: AsyncIterable<Buffer> }> {
    const { response } = await this.#send('readFile', { path });
    const { [FILE_MODE_HEADER]: mode, 'content-length': size } = response.headers;
    return { mode: Number(mode), size: size ? Number(size) : undefined, body: response };
  }

  async copy(order: Args<'copy'>): Promise<AsyncGenerator<CopyFrame>> {
    return copyFramesOf(await this.#send('copy', order));
  }

  tunnel<Name extends keyof TunnelCalls>(name: Name, args: Args<Name>): Promise<Socket> {
    return whenRunning(this.#caller, this.id, (item) => tunnelToHost(this.#caller, item, name, args));
  }

  /** The same guest, with calls that also end when `signal` aborts. */
  until(signal: AbortSignal): Guest {
    return new Guest({ ...this.#caller, signal: AbortSignal.any([this.#caller.signal, signal]) }, this.id);
  }

  async #result<Name extends CallName>(name: Name, args: Args<Name>, upload?: Upload): Promise<Result<Name>> {
    const result = await json((await this.#send(name, args, upload)).response);
    this.#note(undefined);
    return result as Result<Name>;
  }

  #send<Name extends CallName>(name: Name, args: Args<Name>, upload?: Upload): Promise<Answer> {
    const caller = this.#caller;
    this.#note('nothing-done');
    return whenRunning(caller, this.id, async (item) => {
      caller.signal.throwIfAborted();
      this.#note('unfinished');
      const response = await callHost(caller, item, name, args, upload).catch((error: unknown) => {
        const didNothing = error instanceof HostRefusal ? error.didNothing : error instanceof VersionMismatch;
        if (didNothing) this.#note('nothing-done');
        throw error;
      });
      if (!response) this.#note('nothing-done');
      return response && { response, hostId: item.owner.host_id };
    });
  }

  /** Under an idempotency key, tells the attempt whether its call may have done something. */
  #note(verdict: Attempt['verdict']): void {
    if (this.#caller.attempt) this.#caller.attempt.verdict = verdict;
  }
}
