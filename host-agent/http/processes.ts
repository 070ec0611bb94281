import { TorporError } from '../../shared/errors.ts';
import { ndjson } from '../../shared/http/answers.ts';
import type { OutputBatch } from '../../shared/protocols/guest/messages.ts';
import { GUEST_ROUTES, REJOIN_EXEC } from '../../shared/wire/guest-routes.ts';
import { type ProcessFrame, ProcessId } from '../../shared/wire/processes.ts';
import type { Guest } from '../guest/guest.ts';
import { type AddRoute, type Admitted, commandOf } from './admitted.ts';
import { answerExec, rejoinCommand, startCommand } from './exec.ts';
import { type Broken, follow } from './follow.ts';
import { RunningCommand } from './running-command.ts';

type ProcessCall = Admitted & { param: (name: string) => string };

const OK = { ok: true } as const;

function processIdOf({ param }: ProcessCall): string {
  const id = ProcessId.safeParse(param('process_id')).data;
  if (!id) throw new TorporError('not_found', 'There is no such process.');
  return id;
}

/** A short call about one process. */
function ask<T>(call: ProcessCall, work: (guest: Guest, processId: string) => Promise<T>): Promise<T> {
  return call.visit.finish(() => work(call.visit.guest, processIdOf(call)));
}

async function* framesOf(
  batches: AsyncIterable<OutputBatch | Broken>,
  process_id: string,
  after: number,
): AsyncGenerator<ProcessFrame[]> {
  let offset = after;
  for await (const batch of batches) {
    if ('broken' in batch) return yield [{ type: 'error', error: batch.broken, process_id, offset }];
    offset += batch.chunks.length;
    const frames: ProcessFrame[] = batch.chunks.map(({ seq, stream, data }) => ({
      type: 'data',
      seq,
      stream,
      data_base64: data.toString('base64'),
    }));
    const { exit } = batch;
    const causes = { timed_out: exit?.timedOut || undefined, out_of_memory: exit?.outOfMemory };
    if (exit) frames.push({ type: 'exit', exit_code: exit.exitCode ?? undefined, signal: exit.signal, ...causes });
    yield frames.length > 0 ? frames : [{ type: 'heartbeat' }];
  }
}

export function processRoutes(add: AddRoute): void {
  add(GUEST_ROUTES.exec, (call) => answerExec(call, startCommand));
  add(REJOIN_EXEC, (call) => answerExec(call, rejoinCommand));

  add(GUEST_ROUTES.startProcess, async (call) => {
    const { visit, body, record } = call;
    const started = await visit.finish(async () =>
      visit.guest.spawn({ ...(await commandOf(call, body)), pty: body.pty }, call.keyedProcessId),
    );
    record({ type: 'command', cmd: body.cmd ?? 'shell', process_id: started.process_id, outcome: 'started' });
    return started;
  });
  add(GUEST_ROUTES.listProcesses, async ({ visit }) => ({
    processes: await visit.finish(() => visit.guest.listProcesses()),
  }));
  add(GUEST_ROUTES.getProcess, (call) => ask(call, (guest, id) => guest.getProcess(id)));
  add(GUEST_ROUTES.terminate, async (call) => {
    const details = await ask(call, (guest, id) => guest.terminate(id, call.query.grace_ms));
    RunningCommand.find(call.visit, details.process_id)?.terminated();
    return details;
  });
  add(GUEST_ROUTES.input, async (call) => ({
    input_seq: await ask(call, (guest, id) => guest.input(id, Buffer.from(call.body.data_base64, 'base64'))),
  }));
  add(GUEST_ROUTES.closeStdin, (call) => ask(call, (guest, id) => guest.closeStdin(id)).then(() => OK));
  add(GUEST_ROUTES.resizeTerminal, (call) =>
    ask(call, (guest, id) => guest.resize(id, call.body.rows, call.body.cols)).then(() => OK),
  );
  add(GUEST_ROUTES.signal, (call) => ask(call, (guest, id) => guest.signal(id, call.body.signal)).then(() => OK));
  add(GUEST_ROUTES.wait, (call) => {
    call.visit.ended.throwIfAborted();
    return call.visit.guest.wait(processIdOf(call), call.query.scope, call.query.timeout_ms).finally(call.visit.hold());
  });

  add(GUEST_ROUTES.connect, async (call) => {
    const { visit, signal, query } = call;
    const processId = processIdOf(call);
    const first = await ask(call, (guest) => guest.read(processId, query.after, 0));
    const batches = follow({ visit, processId, first, after: query.after, signal });
    return ndjson(framesOf(batches, processId, query.after), { 'X-Process-Id': processId });
  });
}
