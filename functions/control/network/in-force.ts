// Calls to a sandbox's host that neither wake the sandbox nor count as its activity.
import { json } from 'node:stream/consumers';
import { backoffMs, sleep } from '../../../shared/async.ts';
import { hasCode, TorporError } from '../../../shared/errors.ts';
import { errorIn } from '../../../shared/http/answers.ts';
import { isDoomed } from '../../../shared/lifecycle.ts';
import { LIFECYCLE_WAIT_MS } from '../../../shared/limits.ts';
import { type Connectivity, NO_TRAFFIC, type Traffic } from '../../../shared/store/connectivity.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { orderSandbox } from '../../../shared/store/sandboxes.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { HOST_PATHS } from '../../../shared/wire/network.ts';
import type { Caller } from '../caller.ts';
import { callHost } from '../guest/host-call.ts';
import { ownSandbox, wrongState } from '../sandboxes/lookup.ts';

const RETRY_FIRST_MS = 20;
const COUNTS_WAIT_MS = scaled(5 * SECOND_MS);

/** The host's counts, or `undefined` if it is away, slow, or does not have the sandbox. */
async function askOwner(
  caller: Caller,
  { owner, ...item }: SandboxItem,
  request: { method: string; path: string; waitMs: number },
): Promise<Traffic | undefined> {
  if (!owner) return undefined;
  const signal = AbortSignal.timeout(Math.max(1, request.waitMs));
  const call = { method: request.method, path: `/v1/sandboxes/${item.id}${request.path}` };
  const response = await callHost({ ...caller, signal }, { ...item, owner }, call).catch((error: unknown) => {
    if (!hasCode(error, 'host_unreachable')) throw error;
  });
  if (!response) return undefined;
  const body = await json(response);
  if (response.statusCode === 200) return (body as { data: Traffic }).data;
  throw errorIn(body) ?? new Error(`Host ${owner.host_id} answered ${response.statusCode}.`);
}

export async function trafficOf(caller: Caller, item: SandboxItem): Promise<Traffic> {
  const live = await askOwner(caller, item, { method: 'GET', path: HOST_PATHS.traffic, waitMs: COUNTS_WAIT_MS });
  return live ?? (item.owner ? await ownSandbox(caller, item.id) : item).traffic ?? NO_TRAFFIC;
}

/**
 * Returns once nothing can run under the settings from before `stored`: its owner has confirmed the new ones, or that
 * owner's guest has stopped. Whoever starts a guest later reads them first.
 */
export async function putInForce(caller: Caller, stored: SandboxItem, { keys = false } = {}): Promise<void> {
  const deadline = Date.now() + LIFECYCLE_WAIT_MS;
  const path = `${HOST_PATHS.apply}${keys ? '?keys=1' : ''}`;
  const mayRun = ({ owner, owner_epoch, status }: SandboxItem): boolean =>
    owner !== undefined && owner_epoch === stored.owner_epoch && status !== 'error' && status !== 'forking';
  for (let item = stored, attempt = 0; mayRun(item); item = await ownSandbox(caller, item.id)) {
    if (await askOwner(caller, item, { method: 'POST', path, waitMs: deadline - Date.now() })) return;
    if (Date.now() >= deadline) {
      const message = `The change is stored, but host ${item.host_id} has not confirmed it. It may not be in force yet.`;
      throw new TorporError('host_unreachable', message);
    }
    await sleep(backoffMs(attempt++, RETRY_FIRST_MS, SECOND_MS), caller.signal);
  }
}

/** Changes a sandbox's network settings, in any state but destroyed, and returns once the change is in force. */
export async function changeConnectivity(
  caller: Caller,
  seen: SandboxItem,
  change: (item: SandboxItem) => Connectivity,
): Promise<SandboxItem> {
  let keys = false;
  const { item } = await orderSandbox(caller, seen, (newest) => {
    if (isDoomed(newest.status)) throw wrongState(newest, 'change it');
    const edit = change(newest);
    keys = edit.ssh_pubkeys !== undefined;
    return edit;
  });
  await putInForce(caller, item, { keys });
  return item;
}
