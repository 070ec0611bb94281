// A process's output in the native API's shapes: one buffered result, or lines of JSON.
import { StringDecoder } from 'node:string_decoder';
import { ndjson } from '../../../shared/http/answers.ts';
import type { Ending } from '../../../shared/protocols/host/frames.ts';
import { streamOf } from '../../../shared/protocols/host/frames.ts';
import type { ExecFrame, ExecResponse } from '../../../shared/wire/exec.ts';
import type { ProcessFrame } from '../../../shared/wire/processes.ts';
import { type Collected, type Output, whyKilled } from '../../control/guest/output.ts';

export const NO_EXIT_CODE = -1;
export const HOST_LOST = 'The connection to the host broke.';

export interface Exec {
  processId: string;
  timeoutMs: number;
  binary?: boolean;
}

/** A streamed answer, which ends with `lastFrame` if the host's breaks off. */
export function streamFrames(
  batches: AsyncIterable<object[]> | object[][],
  lastFrame: object,
  processId?: string,
): Response {
  async function* whole(): AsyncGenerator<object[]> {
    try {
      yield* batches;
    } catch {
      yield [lastFrame];
    }
  }
  return ndjson(whole(), processId ? { 'X-Process-Id': processId } : {});
}

function endingOf({ processId, timeoutMs }: Exec, end: Ending, offset: number): ExecFrame & { exit_code: number } {
  if (end.type === 'detached') {
    const advice = end.paused ? ` The command lives on: connect to process ${processId} after ${offset}.` : '';
    return { exit_code: NO_EXIT_CODE, error: `${end.reason}${advice}`, process_id: processId, offset };
  }
  return {
    exit_code: end.exitCode ?? NO_EXIT_CODE,
    signal: end.signal,
    out_of_memory: end.outOfMemory,
    timed_out: end.timedOut || undefined,
    error: whyKilled(end, timeoutMs),
  };
}

/** A character that the cut would split is left out whole. */
function textOf(kept: Buffer, droppedBytes: number | undefined): string {
  if (!droppedBytes) return kept.toString();
  const notice = `[output truncated: ${kept.length} of ${kept.length + droppedBytes} bytes shown]`;
  return `${new StringDecoder('utf8').write(kept)}\n${notice}\n`;
}

export function execResult(exec: Exec, { stdout, stderr, end, offset: after }: Collected): ExecResponse {
  const { process_id, offset, ...ending } = endingOf(exec, end, after);
  const dropped = end.droppedBytes;
  const result = {
    stdout: textOf(stdout, dropped.stdout),
    stderr: textOf(stderr, dropped.stderr),
    ...ending,
    stdout_truncated: dropped.stdout ? true : undefined,
    stderr_truncated: dropped.stderr ? true : undefined,
  };
  return { result, exec_ms: end.elapsedMs, process_id, offset };
}

export async function* execFrames(exec: Exec, output: AsyncIterable<Output>): AsyncGenerator<ExecFrame[]> {
  const decoders = { stdout: new StringDecoder('utf8'), stderr: new StringDecoder('utf8') };
  const frame = (stream: string, text: string): ExecFrame[] => (text ? [{ [stream]: text }] : []);
  for await (const { chunks, offset, end } of output) {
    const frames = chunks.flatMap((chunk) =>
      exec.binary
        ? frame(`${streamOf(chunk)}_base64`, chunk.data.toString('base64'))
        : frame(streamOf(chunk), decoders[streamOf(chunk)].write(chunk.data)),
    );
    if (end) {
      const rest = Object.entries(decoders).flatMap(([stream, decoder]) => frame(stream, decoder.end()));
      frames.push(...rest, endingOf(exec, end, offset));
    }
    yield chunks.length > 0 || end ? frames : [{ hb: true }];
  }
}

export async function* processFrames(
  process_id: string,
  output: AsyncIterable<Output>,
): AsyncGenerator<ProcessFrame[]> {
  for await (const { chunks, offset, end } of output) {
    const frames = chunks.map(
      ({ seq, stream, data }): ProcessFrame => ({ type: 'data', seq, stream, data_base64: data.toString('base64') }),
    );
    if (end?.type === 'detached') frames.push({ type: 'error', error: end.reason, process_id, offset });
    if (end?.type === 'exited') {
      const causes = { timed_out: end.timedOut || undefined, out_of_memory: end.outOfMemory };
      frames.push({ type: 'exit', exit_code: end.exitCode ?? undefined, signal: end.signal, ...causes });
    }
    yield frames.length > 0 ? frames : [{ type: 'heartbeat' }];
  }
}
