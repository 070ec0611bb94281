// Moves an account's arrivals into its tally, day pages and ledger, one batch at a time:
//
//   1. One write to the tally charges the batch and names its runs. This is the only write that decides anything.
//   2. The day pages take the batch. Each records the last batch that it has.
//   3. Each run gets its filed entry, which therefore proves that it is charged and in its pages.
//   4. The tally forgets the names, and the next batch may begin.
//   5. Arrivals that have a filed entry are deleted.
//
// Steps 2 to 5 can be repeated by anyone at any time, so a worker may die between any two writes or run twice at once.
import { mapLimit } from '../../../shared/async.ts';
import type { Table } from '../../../shared/aws/table.ts';
import {
  arrivalKey,
  arrivalsOf,
  type Entry,
  getArrival,
  getFiled,
  putFiled,
  runId,
} from '../../../shared/store/ledger.ts';
import { getTally, type Tally } from '../../control/store/credit.ts';
import { addToPages, BATCH_MAX_BYTES } from '../../control/store/day-pages.ts';
import { costOf, rateCards } from '../../control/store/rates.ts';

const BATCH_MAX_RUNS = 200;
const AT_ONCE = 8;

async function finish(table: Table, accountId: string, tally: Tally, runs: Entry[]): Promise<void> {
  const entries = runs.map((entry) => ({ ...entry, batch: tally.batch, cards: tally.cards }));
  await addToPages(table, accountId, tally.batch, entries);
  await mapLimit(entries, AT_ONCE, (entry) => putFiled(table, accountId, entry));
  // If this is refused, another worker has done the same.
  await table.advance({ ...tally, filing: [] });
}

function fitting(runs: Entry[]): Entry[] {
  let bytes = 0;
  return runs.filter((entry, index) => {
    bytes += Buffer.byteLength(JSON.stringify(entry));
    return index === 0 || bytes <= BATCH_MAX_BYTES;
  });
}

/** Takes one step through an account's arrivals. Gives `false` when there is nothing left to do. */
export async function fileBatch(table: Table, accountId: string): Promise<boolean> {
  const tally = await getTally(table, accountId);
  if (tally.filing.length > 0) {
    // An arrival that is gone has been filed, and then every page has the batch already.
    const left = await mapLimit(tally.filing, AT_ONCE, (id) => getArrival(table, accountId, id));
    const runs = left.flatMap((entry) => entry ?? []);
    await finish(table, accountId, tally, runs);
    return true;
  }

  const arrivals = await arrivalsOf(table, accountId, { limit: BATCH_MAX_RUNS });
  const filed = await mapLimit(arrivals, AT_ONCE, (entry) => getFiled(table, accountId, runId(entry)));
  const batch = fitting(arrivals.filter((_, index) => !filed[index]));
  if (batch.length > 0) {
    const cards = await rateCards(table);
    const spent = batch.reduce((sum, entry) => sum + BigInt(costOf(entry, cards)), BigInt(tally.spent));
    const next = { ...tally, batch: tally.batch + 1, spent, filing: batch.map(runId), cards: cards.length };
    // The tally was read before the filed entries. If it has not moved, no batch has had any of these runs.
    const charged = await table.advance(next);
    if (!charged) return true;
    await finish(table, accountId, charged, batch);
  }
  const done = [...batch, ...filed.flatMap((entry) => entry ?? [])];
  await mapLimit(done, AT_ONCE, (entry) => table.delete(arrivalKey(accountId, runId(entry))));
  return arrivals.length === BATCH_MAX_RUNS || done.length < arrivals.length;
}
