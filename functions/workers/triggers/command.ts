// A run's command starts at most once, however often a worker dies. It is started behind a gate: a shell that takes in
// the event and then waits for one more line. That line goes only to the process whose id is on the run's item, and
// only one id is ever stored there. So a start that was cut short can always be made again.

import { hasCode } from '../../../shared/errors.ts';
import { newProcessId } from '../../../shared/process-ids.ts';
import type { ProcessDetails } from '../../../shared/protocols/guest/records.ts';
import { streamOf } from '../../../shared/protocols/host/frames.ts';
import { scaled } from '../../../shared/timeouts.ts';
import { KIB, SECOND_MS } from '../../../shared/units.ts';
import { OUTPUT_KEPT_BYTES, type TriggerCommand } from '../../../shared/wire/triggers.ts';
import { gated } from '../../control/events/trigger-command.ts';
import type { Guest } from '../../control/guest/guest.ts';
import type { Outcome, RunLease } from '../../control/store/trigger-runs.ts';

/** In base64 it fits one call. */
const INPUT_BYTES = 180 * KIB;
const WAIT_MAX_MS = 25 * SECOND_MS;
const KILL_GRACE_MS = 2 * SECOND_MS;
const READ_OUTPUT_MS = scaled(30 * SECOND_MS);

/** A gate that has exited takes no input, and has its reason in its output. */
async function write(guest: Guest, processId: string, bytes: Buffer): Promise<void> {
  await guest
    .call('input', { processId, base64: bytes.toString('base64') })
    .catch((error: unknown) => (hasCode(error, 'conflict') ? undefined : Promise.reject(error)));
}

async function endStrayGates(guest: Guest, lease: RunLease): Promise<void> {
  const processes = await guest.call('listProcesses', {});
  // If the lease is still this worker's now, nobody can record any of those.
  await lease.renew();
  for (const { process_id, args, leader_exited } of processes) {
    const isStray = args?.[2] === lease.item.id && process_id !== lease.item.process_id && !leader_exited;
    if (isStray) await guest.call('terminate', { processId: process_id, graceMs: 0 });
  }
}

/** Leaves the command behind its gate, with the whole event, and recorded on the run. */
export async function stageCommand(
  guest: Guest,
  lease: RunLease,
  command: TriggerCommand,
  event: string,
): Promise<void> {
  await (lease.item.attempted ? endStrayGates(guest, lease) : lease.renew({ attempted: true }));
  if (lease.item.process_id) return;
  const bytes = Buffer.from(event);
  const process_id = newProcessId('process');
  await guest.call('spawn', { ...gated(command, lease.item, bytes.length), processId: process_id });
  for (let at = 0; at < bytes.length; at += INPUT_BYTES) {
    await write(guest, process_id, bytes.subarray(at, at + INPUT_BYTES));
  }
  await lease.renew({ process_id, started_at: Date.now(), waiting: undefined, troubles: 0 });
}

/** The end of each stream. Descendants may keep them open, so only what is there by now is read. */
async function lastOutput(guest: Guest, { process_id: processId, output }: ProcessDetails): Promise<Partial<Outcome>> {
  if (output.bytes === 0) return {};
  const tails = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };
  const reader = guest.until(AbortSignal.timeout(READ_OUTPUT_MS));
  const after = Math.max(output.oldest_seq - 1, 0);
  for await (const { chunks, offset } of await reader.output('follow', { processId, after })) {
    for (const chunk of chunks.filter(({ seq }) => seq <= output.newest_seq)) {
      const stream = streamOf(chunk);
      tails[stream] = Buffer.concat([tails[stream], chunk.data]).subarray(-OUTPUT_KEPT_BYTES);
    }
    if (chunks.length === 0 || offset >= output.newest_seq) break;
  }
  const text = (tail: Buffer): string | undefined => tail.toString().replace(/^\ufffd{1,3}/, '') || undefined;
  return { stdout: text(tails.stdout), stderr: text(tails.stderr) };
}

function outcomeOfExit(
  { exit_code, signal, out_of_memory }: ProcessDetails,
  timeoutSeconds: number | undefined,
): Outcome {
  const ending = { exit_code: exit_code ?? undefined, signal };
  if (timeoutSeconds) {
    return {
      status: 'failed',
      ...ending,
      timed_out: true,
      reason: `The command was killed after ${timeoutSeconds} s.`,
    };
  }
  if (exit_code === 0) return { status: 'succeeded', ...ending };
  const exit = signal ? `was ended by ${signal}` : `exited with code ${exit_code}`;
  const how = out_of_memory ? 'ran out of memory' : exit;
  return { status: 'failed', ...ending, reason: `The command ${how}.` };
}

/** Opens the gate, and waits for the command to end. What it leaves running lives on, unless it ran out of time. */
export async function followCommand(guest: Guest, lease: RunLease, processId: string): Promise<Outcome> {
  if (!lease.item.released) {
    await write(guest, processId, Buffer.from('\n'));
    await lease.renew({ released: true, started_at: Date.now() });
  }
  const { started_at = 0, timeout_seconds } = lease.item;
  for (;;) {
    const leftMs = started_at + timeout_seconds * SECOND_MS - Date.now();
    // An open wait also keeps the sandbox from an idle pause.
    const exited = await guest
      .call('wait', { processId, scope: 'leader', timeoutMs: Math.max(Math.min(leftMs, WAIT_MAX_MS), 0) })
      .catch((error: unknown) => (hasCode(error, 'timeout') ? undefined : Promise.reject(error)));
    if (lease.item.troubles > 0) await lease.renew({ troubles: 0, waiting: undefined });
    if (!exited && leftMs > 0) continue;
    if (!exited) await lease.renew({ overdue: true });
    const details = exited ?? (await guest.call('terminate', { processId, graceMs: KILL_GRACE_MS }));
    // The outcome matters more than output that a busy descendant has pushed out.
    const output = await lastOutput(guest, details).catch((error: unknown) =>
      hasCode(error, 'output_evicted') ? {} : Promise.reject(error),
    );
    return { ...outcomeOfExit(details, lease.item.overdue ? timeout_seconds : undefined), ...output };
  }
}
