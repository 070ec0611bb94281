// How long a month of usage takes to answer, for an account with 10,000 runs.
import assert from 'node:assert';
import { Transport } from '../sdk/transport.ts';
import { mapLimit, poll } from '../shared/async.ts';
import type { ServiceAddress } from '../shared/aws/clients.ts';
import { Table } from '../shared/aws/table.ts';
import { SHAPES, type Shape } from '../shared/catalog.ts';
import { newId } from '../shared/ids.ts';
import { arrivalsOf, type Entry, recordEntry } from '../shared/store/ledger.ts';
import { timestamp } from '../shared/time.ts';
import { DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS } from '../shared/units.ts';
import type { Usage } from '../shared/wire/usage.ts';

const INTERVALS = 10_000;
const MONTH_MS = 30 * DAY_MS;
const LONGEST_RUN_MS = 2 * HOUR_MS;
const TEAMS = 20;
const ROUNDS = 10;
const TARGET_MS = SECOND_MS;
const WRITES_AT_ONCE = 8;
const FILING_TIMEOUT_MS = 15 * MINUTE_MS;

const QUESTIONS = {
  total: {},
  by_hour: { bucket: 'hour' },
  by_day_and_label: { bucket: 'day', group_by: 'label:team' },
};
type Question = keyof typeof QUESTIONS;

/** What this needs of a running stack. `api` holds an operator key. */
export interface UsageStack {
  api: Transport;
  name: string;
  table: { near: ServiceAddress };
}

export interface Timing {
  median_ms: number;
  p95_ms: number;
}

/** The figures at the top are those of the slowest question. */
export interface UsageFigures extends Timing {
  intervals: number;
  target_ms: number;
  questions: Record<string, Timing>;
}

/** Each run is of a sandbox and a job of its own, which packs least well. */
function runOf(index: number, from: number): Entry {
  const shape = SHAPES[index % SHAPES.length] as Shape;
  const started_at = from + Math.floor(((MONTH_MS - LONGEST_RUN_MS) * index) / INTERVALS);
  return {
    sandbox_id: newId('sb'),
    number: 1,
    started_at,
    ended_at: started_at + 1 + ((index * 7_919_993) % LONGEST_RUN_MS),
    shape: shape.id,
    cpu_pct: shape.cpu_quota_pct ?? shape.vcpu * 100,
    mem_mib: shape.mem_mib,
    disk_mib: shape.default_disk_mib,
    labels: [
      ['team', `team-${index % TEAMS}`],
      ['job', crypto.randomUUID()],
    ],
  };
}

function timingOf(timesMs: number[]): Timing {
  const sorted = timesMs.toSorted((a, b) => a - b);
  const rank = (share: number): number => Math.round(sorted[Math.ceil(share * sorted.length) - 1] as number);
  return { median_ms: rank(0.5), p95_ms: rank(0.95) };
}

/** Enters the runs as hosts would, waits for the stack's own meter to file them, and then asks the public API. */
export async function measureUsage(stack: UsageStack): Promise<UsageFigures> {
  const table = new Table(stack.table.near, stack.name);
  const account = await stack.api.call<{ id: string; api_key: string }>('POST', '/v1/accounts', { name: 'benchmark' });
  const api = new Transport({ url: stack.api.url, apiKey: account.api_key });
  const to = Date.now();
  const from = to - MONTH_MS;
  const runs = Array.from({ length: INTERVALS }, (_, index) => runOf(index, from));
  await mapLimit(runs, WRITES_AT_ONCE, (entry) => recordEntry(table, account.id, entry));
  const isFiled = async (): Promise<true | undefined> =>
    (await arrivalsOf(table, account.id, { limit: 1 })).length === 0 || undefined;
  assert(await poll(isFiled, { timeoutMs: FILING_TIMEOUT_MS, intervalMs: 500 }), 'The meter did not file the runs.');

  const ranMs = runs.reduce((sum, run) => sum + run.ended_at - run.started_at, 0);
  const times: Record<Question, number[]> = { total: [], by_hour: [], by_day_and_label: [] };
  for (let round = 0; round < ROUNDS; round++) {
    for (const [name, question] of Object.entries(QUESTIONS)) {
      const query = new URLSearchParams({ from: timestamp(from), to: timestamp(to), ...question });
      const startedAt = performance.now();
      const usage = await api.call<Usage>('GET', `/v1/usage?${query}`);
      times[name as Question].push(performance.now() - startedAt);
      assert.equal(usage.running_ms, ranMs);
    }
  }
  const questions = Object.fromEntries(Object.entries(times).map(([name, timesMs]) => [name, timingOf(timesMs)]));
  const slowest = Object.values(questions).reduce((a, b) => (b.median_ms > a.median_ms ? b : a));
  return { intervals: INTERVALS, target_ms: TARGET_MS, ...slowest, questions };
}
