// Calls to a guest that may have an Idempotency-Key. The key's record says whether an attempt may have started a
// process, and gives that process its id. So a repeat never starts one: it asks whichever host has the sandbox for the one
// that is there. The record alone keeps a command from running twice, whatever the guest has forgotten.
import { createHash } from 'node:crypto';
import { TorporError } from '../../../../shared/errors.ts';
import { HOLD_WAIT_MS } from '../../../../shared/limits.ts';
import { newProcessId, type ProcessKind } from '../../../../shared/process-ids.ts';
import type { Args, Result } from '../../../../shared/protocols/host/calls.ts';
import type { Caller } from '../../../control/caller.ts';
import { Guest } from '../../../control/guest/guest.ts';
import { askHost, HostRefusal, type Upload } from '../../../control/guest/host-call.ts';
import { ownSandbox } from '../../../control/sandboxes/lookup.ts';
import { REPLAYED_HEADER } from './once.ts';

/** A command with a key outlives its client, so that a repeat can rejoin it. None can come with a revoked credential. */
function killOnRevocation(caller: Caller, sandboxId: string, processId: string): void {
  const kill = async (): Promise<void> => {
    const item = await ownSandbox(caller, sandboxId);
    const unbound = { ...caller, signal: AbortSignal.timeout(HOLD_WAIT_MS) };
    await askHost(unbound, item, 'terminate', { processId, graceMs: 0 });
  };
  // If this fails, the host kills the command when nobody has rejoined it.
  caller.revoked?.addEventListener('abort', () => void kill().catch(() => {}));
}

/** `answer` starts the process, or for a retry finds the one that an earlier attempt started. */
export async function startOnce(
  caller: Caller,
  sandboxId: string,
  kind: ProcessKind,
  answer: (processId: string, isRetry: boolean) => Promise<Response>,
): Promise<Response> {
  const { attempt } = caller;
  const processId = newProcessId(kind, attempt?.keys.derive('process', attempt.seed));
  if (attempt && kind === 'exec') killOnRevocation(caller, sandboxId, processId);
  if (!attempt?.isRetry) return answer(processId, false);

  const response = await answer(processId, true).catch((error: unknown) => {
    if (!(error instanceof HostRefusal && error.code === 'not_found')) throw error;
    const message =
      'An earlier attempt with this Idempotency-Key may or may not have run the command, and the sandbox has no record ' +
      'of it. Check, and use a new key to run it again.';
    throw new TorporError('conflict', message, { process_id: processId });
  });
  response.headers.set(REPLAYED_HEADER, 'true');
  return response;
}

/** With a key, once all of the body is here the upload outlives its client, so that its answer is kept for the repeat. */
export function uploadOnce(
  caller: Caller,
  sandboxId: string,
  args: Args<'writeFile'>,
  upload: Upload,
): Promise<Result<'writeFile'>> {
  const { attempt } = caller;
  if (!attempt) return new Guest(caller, sandboxId).writeFile(args, upload);
  const cut = new AbortController();
  const onGone = (): void => {
    if (!attempt.bodyDigest) cut.abort(caller.signal.reason);
  };
  if (caller.signal.aborted) onGone();
  caller.signal.addEventListener('abort', onGone);
  const signal = caller.revoked ? AbortSignal.any([cut.signal, caller.revoked]) : cut.signal;
  return new Guest({ ...caller, signal }, sandboxId).writeFile(args, async function* () {
    const hash = createHash('sha256');
    for await (const chunk of upload()) {
      hash.update(chunk);
      yield chunk;
    }
    attempt.bodyDigest = hash.digest('hex');
  });
}
