import assert from 'node:assert';
import { TorporError } from '../../../shared/errors.ts';
import type { OutputChunk } from '../../../shared/protocols/guest/messages.ts';
import { type Ending, type OutputFrame, streamOf } from '../../../shared/protocols/host/frames.ts';

/** The next of a process's output. Without chunks or an ending, it says that the process has been quiet for a while. */
export type Output = Omit<OutputFrame, 'chunks'> & { chunks: OutputChunk[] };

export interface Collected {
  stdout: Buffer;
  stderr: Buffer;
  offset: number;
  end: Ending;
}

/** Copies what it is given, since a guest may send a million chunks of one byte, and each would keep its whole frame. */
class GrowingBuffer {
  #buffer = Buffer.alloc(0);
  #length = 0;

  get bytes(): Buffer {
    return this.#buffer.subarray(0, this.#length);
  }

  append(data: Buffer): void {
    const needed = this.#length + data.length;
    if (needed > this.#buffer.length) this.#buffer = Buffer.concat([this.bytes], 2 * needed);
    this.#length += data.copy(this.#buffer, this.#length);
  }
}

/** All of a command's output. The call's `keepBytes` is what bounds it. */
export async function collect(output: AsyncIterable<Output>): Promise<Collected> {
  const data = { stdout: new GrowingBuffer(), stderr: new GrowingBuffer() };
  let last: Output | undefined;
  for await (last of output) for (const chunk of last.chunks) data[streamOf(chunk)].append(chunk.data);
  assert(last?.end);
  return { stdout: data.stdout.bytes, stderr: data.stderr.bytes, offset: last.offset, end: last.end };
}

export function isSpawnFailure(error: unknown): error is TorporError {
  return error instanceof TorporError && Boolean(error.details.spawn_failed);
}

/** Why a command failed, if the sandbox killed it or a process of it. */
export function whyKilled(exit: Extract<Ending, { type: 'exited' }>, timeoutMs: number): string | undefined {
  if (exit.timedOut) return `The command was killed after ${timeoutMs} ms.`;
  if (!exit.outOfMemory || exit.exitCode === 0) return undefined;
  const victim = exit.signal ? 'The command' : 'A process of the command';
  return `${victim} was killed for lack of memory. The sandbox has ${exit.memoryMib} MiB.`;
}
