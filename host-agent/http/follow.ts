import { hasCode, messageOf, TorporError } from '../../shared/errors.ts';
import type { OutputBatch } from '../../shared/protocols/guest/messages.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { GuestAccess } from '../sandbox/gate.ts';
import { RunningCommand } from './running-command.ts';

/** A stream that has been quiet this long sends a heartbeat. */
const QUIET_MS = 5 * SECOND_MS;
/** Well inside the minute for which a guest keeps output that a slow client has not taken. */
const RENEW_HOLD_MS = 15 * SECOND_MS;

/** The output could be followed no further, though the process may well live on. */
export interface Broken {
  broken: string;
  paused: boolean;
}

export function brokenBy(error: unknown): Broken {
  return { broken: messageOf(error), paused: error instanceof TorporError && error.details.status === 'pausing' };
}

export interface Following {
  access: GuestAccess;
  processId: string;
  /** The batch that the caller has already read, and the offset that it read after. */
  first: OutputBatch;
  after: number;
  /** Aborts when the client has gone. */
  signal: AbortSignal;
  /** Called if that happens while the guest still runs and the output has not ended. By default it releases the output. */
  onAbandoned?: () => Promise<unknown>;
}

/**
 * A process's output, batch by batch, up to the one with its exit or up to a `Broken`. An empty batch is a quiet spell.
 * Asking for more is what lets the guest drop a batch, so nothing is dropped before the consumer has taken it.
 */
export function follow({
  access,
  processId,
  first,
  after,
  signal,
  onAbandoned = () => access.guest.release(processId),
}: Following): AsyncGenerator<OutputBatch | Broken> {
  const { guest, ended } = access;
  const command = RunningCommand.find(access, processId);
  command?.join();
  // A renewal or a clean-up fails only when the guest has stopped or is wedged, which the next read reports.
  const renewal = setInterval(() => guest.hold(processId).catch(() => {}), RENEW_HOLD_MS);
  const stop = (): void => {
    clearInterval(renewal);
    signal.removeEventListener('abort', abandon);
    ended.removeEventListener('abort', stop);
  };
  const abandon = (): void => {
    stop();
    if (command) command.leave();
    else onAbandoned().catch(() => {});
  };
  signal.addEventListener('abort', abandon);
  ended.addEventListener('abort', stop);
  if (first.exit) command?.exited(first.exit);
  if (first.exit || ended.aborted) stop();
  else if (signal.aborted) abandon();

  return (async function* () {
    let batch = first;
    let offset = after;
    try {
      for (;;) {
        if (batch.exit) {
          stop();
          command?.exited(batch.exit);
        }
        if (batch.chunks.length > 0) access.touch();
        yield batch;
        if (batch.exit || signal.aborted) return;
        offset += batch.chunks.length;
        ended.throwIfAborted();
        batch = await guest.read(processId, offset, QUIET_MS);
      }
    } catch (error) {
      stop();
      // A follower that has left has no say: another may have taken its place.
      if (!signal.aborted) {
        // Falling behind another follower says nothing about the command.
        if (hasCode(error, 'output_evicted')) command?.leave();
        else command?.end('detached');
      }
      yield brokenBy(error);
    }
  })();
}
