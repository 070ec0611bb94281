import assert from 'node:assert';
import { TorporError } from '../../../shared/errors.ts';
import type { OutputChunk } from '../../../shared/protocols/guest/messages.ts';
import type { Ending, OutputFrame } from '../../../shared/protocols/host/frames.ts';

/** The next of a process's output. Without chunks or an ending, it says that the process has been quiet for a while. */
export type Output = Omit<OutputFrame, 'chunks'> & { chunks: OutputChunk[] };

export interface Collected {
  stdout: Buffer;
  stderr: Buffer;
  offset: number;
  end: Ending;
}

export const streamOf = ({ stream }: OutputChunk): 'stdout' | 'stderr' => (stream === 'stderr' ? 'stderr' : 'stdout');

/** All of a command's output. The call's `keepBytes` is what bounds it. */
export async function collect(output: AsyncIterable<Output>): Promise<Collected> {
  const data = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
  let last: Output | undefined;
  for await (last of output) for (const chunk of last.chunks) data[streamOf(chunk)].push(chunk.data);
  assert(last?.end);
  return { stdout: Buffer.concat(data.stdout), stderr: Buffer.concat(data.stderr), offset: last.offset, end: last.end };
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
