// Calls to a guest that have an Idempotency-Key. The key's record says whether an attempt may have started a process,
// and gives that process its id. So a repeat never starts one: it asks whichever host has the sandbox for the one that is
// there. The record alone keeps a command from running twice, whatever the guest has forgotten.
import { createHash } from 'node:crypto';
import type { IncomingMessage } from 'node:http';
import { TorporError } from '../../../../shared/errors.ts';
import { errorIn, NDJSON } from '../../../../shared/http/answers.ts';
import type { Route } from '../../../../shared/http/route.ts';
import { HOLD_WAIT_MS } from '../../../../shared/limits.ts';
import { newProcessId } from '../../../../shared/process-ids.ts';
import { EXEC_STATE_HEADER, GUEST_ROUTES, PROCESS_ID_HEADER } from '../../../../shared/wire/guest-routes.ts';
import type { Caller } from '../../../control/caller.ts';
import { callHost, type HostRequest } from '../../../control/guest/host-call.ts';
import { whenRunning } from '../../../control/guest/reach-guest.ts';
import type { Attempt } from '../../../control/idempotency/attempt.ts';
import { ownSandbox } from '../../../control/sandboxes/lookup.ts';
import { REPLAYED_HEADER } from './once.ts';

export interface KeyedCall {
  caller: Caller;
  attempt: Attempt;
  route: Route;
  sandboxId: string;
  request: HostRequest;
  /** Makes the client's answer of the host's. */
  relay(answer: IncomingMessage): Promise<Response>;
}

/** Passes a call on, and tells its attempt whether it may have done something. */
async function send({ caller, attempt, sandboxId, request, relay }: KeyedCall): Promise<Response> {
  attempt.verdict = 'nothing-done';
  const answer = await whenRunning(caller, sandboxId, async (item) => {
    caller.signal.throwIfAborted();
    attempt.verdict = 'unfinished';
    const answer = await callHost(caller, item, request);
    if (!answer) attempt.verdict = 'nothing-done';
    return answer;
  });
  const response = await relay(answer);
  const state = answer.headers[EXEC_STATE_HEADER];
  if (state === 'not-started' || (await isGuestsRefusal(response))) attempt.verdict = 'nothing-done';
  else if (response.ok && !state && response.headers.get('content-type') !== NDJSON) attempt.verdict = undefined;
  return response;
}

/** A host says `wrong_state` for a call that a pause or a reboot cut off, which the guest may have carried out. */
async function isGuestsRefusal(response: Response): Promise<boolean> {
  if (response.status < 400 || response.status >= 500) return false;
  const body = await response
    .clone()
    .json()
    .catch(() => undefined);
  return errorIn(body)?.code !== 'wrong_state';
}

/** A command with a key outlives its client, so that a repeat can rejoin it. None can come with a revoked credential. */
function killOnRevocation({ caller, sandboxId }: KeyedCall, processId: string): void {
  const kill = async (): Promise<void> => {
    const { owner, ...item } = await ownSandbox(caller, sandboxId);
    const request = { method: 'DELETE', path: `/v1/sandboxes/${sandboxId}/processes/${processId}?grace_ms=0` };
    const unbound = { ...caller, signal: AbortSignal.timeout(HOLD_WAIT_MS) };
    if (owner) (await callHost(unbound, { ...item, owner }, request))?.resume();
  };
  // If this fails, the host kills the command when nobody has rejoined it.
  caller.revoked?.addEventListener('abort', () => void kill().catch(() => {}));
}

async function startOnce(call: KeyedCall): Promise<Response> {
  const { attempt, route, request } = call;
  const isExec = route === GUEST_ROUTES.exec;
  const kind = isExec ? 'exec' : (request.json as { pty?: object }).pty ? 'pty' : 'process';
  const processId = newProcessId(kind, attempt.keys.derive('process', attempt.seed));
  if (isExec) killOnRevocation(call, processId);
  const headers = { [PROCESS_ID_HEADER]: processId };
  if (!attempt.isRetry) return send({ ...call, request: { ...request, headers } });

  const path = request.path.replace(/\?|$/, `/${isExec ? 'rejoin' : processId}$&`);
  const response = await send({ ...call, request: isExec ? { ...request, path, headers } : { method: 'GET', path } });
  if (response.ok) response.headers.set(REPLAYED_HEADER, 'true');
  if (response.status !== 404) return response;
  const message =
    'An earlier attempt with this Idempotency-Key may or may not have run the command, and the sandbox has no record ' +
    'of it. Check, and use a new key to run it again.';
  throw new TorporError('conflict', message, { process_id: processId });
}

/** Once all of the body is here, the upload outlives its client, so that its answer is kept for the repeat. */
function uploadOnce(call: KeyedCall, upload: () => AsyncIterable<Uint8Array>): Promise<Response> {
  const { caller, attempt, request } = call;
  const cut = new AbortController();
  const onGone = (): void => {
    if (!attempt.bodyDigest) cut.abort(caller.signal.reason);
  };
  if (caller.signal.aborted) onGone();
  caller.signal.addEventListener('abort', onGone);
  async function* hashed(): AsyncGenerator<Uint8Array> {
    const hash = createHash('sha256');
    for await (const chunk of upload()) {
      hash.update(chunk);
      yield chunk;
    }
    attempt.bodyDigest = hash.digest('hex');
  }
  return send({
    ...call,
    caller: { ...caller, signal: caller.revoked ? AbortSignal.any([cut.signal, caller.revoked]) : cut.signal },
    request: { ...request, upload: hashed },
  });
}

export function callOnce(call: KeyedCall): Promise<Response> {
  const { route, request } = call;
  if (route === GUEST_ROUTES.exec || route === GUEST_ROUTES.startProcess) return startOnce(call);
  return request.upload ? uploadOnce(call, request.upload) : send(call);
}
