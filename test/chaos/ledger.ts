// The ledger against what was seen from outside: the VMMs that ran, and the calls that guests answered.
import { OPERATOR_ACCOUNT_ID } from '../../functions/control/store/accounts.ts';
import { arrivalsOf, type Entry, filedOf } from '../../shared/store/ledger.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Trial } from './trial.ts';
import type { Span } from './watch.ts';

/** How long a busy agent may take to notice that a VMM has died. */
const NOTICE_MS = scaled(3 * SECOND_MS);

const clock = (at: number): string => new Date(at).toISOString().slice(11, 23);

/** How much of a run lies outside every span. */
function uncoveredMs({ started_at, ended_at }: Entry, spans: Span[]): number {
  const covered = spans.map(([from, to]) => Math.max(0, Math.min(to, ended_at) - Math.max(from, started_at)));
  return ended_at - started_at - covered.reduce((sum, ms) => sum + ms, 0);
}

/** What is wrong with the entries of a sandbox that has ended. `heartbeats` are the times of all the hosts' ones. */
export function ledgerProblems(
  entries: Entry[],
  seen: { runs: number; live: Span[]; served: Span[]; heartbeats: Set<number>; leaseMs: number },
): string[] {
  const problems = [];
  const numbers = entries.map(({ number }) => number);
  if (numbers.length !== seen.runs || numbers.some((number, index) => number !== index + 1)) {
    problems.push(`had ${seen.runs} runs, and has entries for [${numbers}]`);
  }
  for (const [index, entry] of entries.entries()) {
    const run = `run ${entry.number} (${clock(entry.started_at)} to ${clock(entry.ended_at)})`;
    if (entry.started_at < entries[index - 1]?.ended_at) problems.push(`is billed twice for the start of ${run}`);
    const idleMs = uncoveredMs(entry, seen.live);
    if (idleMs > NOTICE_MS) problems.push(`is billed for ${idleMs} ms of ${run} in which it was frozen or had no VMM`);
  }
  // A lost host's guests are billed to its last heartbeat, and may have run on until its lease ran out.
  const billed = entries.map(({ started_at, ended_at }) => {
    const wasCut = seen.heartbeats.has(ended_at) || ended_at === started_at;
    return [started_at, ended_at + (wasCut ? seen.leaseMs : 0)];
  });
  for (const [sentAt, answeredAt] of seen.served) {
    if (!billed.some(([from, to]) => from <= answeredAt && sentAt <= to)) {
      problems.push(`answered a call at ${clock(answeredAt)}, which is in no run`);
    }
  }
  return problems;
}

/** `items` are all the sandboxes that there have been, and all have ended. Gives the number of runs. */
export async function checkLedger(trial: Trial, items: SandboxItem[]): Promise<number> {
  const { cluster, heartbeats, leaseMs } = trial;
  const { table } = cluster;
  await trial.until('runs to be filed', async () => (await arrivalsOf(table, OPERATOR_ACCOUNT_ID)).length === 0);
  const from = new Date(Math.min(...items.map(({ created_at }) => created_at)) - SECOND_MS).toISOString();
  const { data } = await trial.api.call('GET', `/v1/usage?from=${from}&group_by=sandbox`);
  let totalMs = 0;
  for (const { id, runs } of items) {
    const entries = await filedOf(table, OPERATOR_ACCOUNT_ID, id);
    const [live, served] = [trial.watch.live.get(id) ?? [], trial.subjects.get(id)?.served ?? []];
    const problems = ledgerProblems(entries, { runs, live, served, heartbeats, leaseMs });
    const ms = entries.reduce((sum, { started_at, ended_at }) => sum + ended_at - started_at, 0);
    const shown = data.rows.find(({ group }) => group === id)?.running_ms ?? 0;
    if (shown !== ms) problems.push(`has entries for ${ms} ms, and usage of ${shown} ms`);
    for (const problem of problems) trial.find('ledger', `${id} ${problem}.`);
    totalMs += ms;
  }
  if (data.running_ms !== totalMs)
    trial.find('ledger', `Entries sum to ${totalMs} ms, and usage is ${data.running_ms}.`);
  return items.reduce((sum, { runs }) => sum + runs, 0);
}
