import { hasCode, TorporError } from '../../shared/errors.ts';
import type { Args } from '../../shared/protocols/host/calls.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { type Admitted, commandOf } from './admitted.ts';
import { brokenBy, follow } from './follow.ts';
import type { Batches } from './output.ts';
import { RunningCommand } from './running-command.ts';

/** Long enough for a short command to need one round trip, and short enough for a pause to wait out. */
const FIRST_WAIT_MS = 500;
/** How long a rejoinable command outlives its connection, so that its client can come back for it. */
const REJOIN_MS = scaled(30 * SECOND_MS);
const NO_EXIT_CODE = -1;

export async function startCommand(call: Admitted, args: Args<'exec'>): Promise<Batches> {
  const { access, signal } = call;
  const { cmd, processId, stdinBase64, timeoutMs } = args;
  const startedAt = Date.now();
  const stdin = stdinBase64 === undefined ? undefined : Buffer.from(stdinBase64, 'base64');
  const command = { ...(await access.finish(() => commandOf(call, args))), stdin, timeoutMs };
  access.ended.throwIfAborted();
  const running = new RunningCommand(access, processId, args.rejoinable ? REJOIN_MS : 0, (outcome, exit) => {
    const ending = { outcome, exit_code: exit && (exit.exitCode ?? NO_EXIT_CODE), duration_ms: Date.now() - startedAt };
    call.record({ type: 'command', cmd, process_id: processId, ...ending });
  });
  try {
    const first = await access.finish(() => access.guest.exec(processId, command, stdin ? FIRST_WAIT_MS : 0));
    return follow({ access, processId, first, after: 0, signal });
  } catch (error) {
    const didNotStart = error instanceof TorporError && error.details.spawn_failed;
    running.end(didNotStart ? 'did not start' : 'failed');
    if (didNotStart) error.details.elapsed_ms = Date.now() - startedAt;
    if (brokenBy(error).paused) return [brokenBy(error)];
    throw error;
  }
}

export async function rejoinCommand({ access, signal }: Admitted, processId: string): Promise<Batches> {
  const first = await access
    .finish(() => access.guest.read(processId, 0, 0))
    .catch((error: unknown) => {
      if (!hasCode(error, 'output_evicted')) throw error;
      const message = `An earlier attempt started the command as process ${processId}. ${error.message}`;
      throw new TorporError(error.code, message, { ...error.details, process_id: processId });
    });
  if (!first.exit && !RunningCommand.find(access, processId)) {
    // A pause parted it from its first call, and the guest itself reports the exit of such a command.
    new RunningCommand(access, processId, REJOIN_MS, () => {});
  }
  return follow({ access, processId, first, after: 0, signal });
}
