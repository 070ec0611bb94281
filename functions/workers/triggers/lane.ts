// Limits how many runs execute at once. A lane is a semaphore on the table, for one sandbox or one forking trigger, and a
// seat is one of its permits. The lane also records a pending pause or destroy of the sandbox (`owed`), which the last run
// to leave carries out. A run ends only after it has left, so a worker that dies leaks no seat.
import type { Generational, Table } from '../../../shared/aws/table.ts';
import { accountPartition } from '../../control/store/accounts.ts';
import { expiring, getRun, isWaiting, type RunItem, waitingPartition } from '../../control/store/trigger-runs.ts';

export type Ending = 'pause' | 'destroy';

interface LaneItem extends Generational {
  seats: { run_id: string; limit: number }[];
  /** The one run that is left is ending the sandbox, and no other may come in. */
  closing?: boolean;
  owed?: Ending;
}

/** How many of the index's entries may be out of date before a waiting run is missed, and left to the dispatcher. */
const STALE_ENTRIES_MAX = 8;

const without = ({ seats }: LaneItem, id: string): LaneItem['seats'] => seats.filter(({ run_id }) => run_id !== id);
const seats = (lane: LaneItem, { id }: RunItem): boolean => lane.seats.some(({ run_id }) => run_id === id);

async function getLane(table: Table, { account_id, lane }: RunItem): Promise<LaneItem> {
  const key = { pk: `${accountPartition(account_id)}#LANE#${lane}`, sk: 'LANE' };
  return (await table.get<LaneItem>(key)) ?? { ...key, generation: 0, seats: [] };
}

async function changeLane(
  table: Table,
  run: RunItem,
  decide: (lane: LaneItem) => Partial<LaneItem> | undefined,
): Promise<LaneItem> {
  return table.change(await getLane(table, run), (newest) => {
    const fields = decide(newest);
    return fields && { ...newest, ...fields, ...expiring(run.lane, Date.now()) };
  });
}

/** Triggers that share a sandbox share its lane, and the lowest limit among those seated holds. */
function roomIn(lane: LaneItem, { max_concurrent }: RunItem): number {
  return lane.closing ? 0 : Math.min(max_concurrent, ...lane.seats.map(({ limit }) => limit)) - lane.seats.length;
}

/** A worker that stalled can seat a run that another has finished meanwhile. Drops such seats, up to a live one. */
async function dropStaleSeats(table: Table, run: RunItem, lane: LaneItem): Promise<boolean> {
  const stale: string[] = [];
  for (const { run_id } of without(lane, run.id)) {
    const holder = await getRun(table, run.account_id, run_id);
    if (holder && !holder.left) break;
    stale.push(run_id);
  }
  if (stale.length === 0) return false;
  await changeLane(table, run, (newest) => {
    const left = newest.seats.filter(({ run_id }) => !stale.includes(run_id));
    return { seats: left, closing: left.length > 0 ? newest.closing : undefined };
  });
  return true;
}

/** Gives `false` if the run has to wait. */
export async function takeSeat(table: Table, run: RunItem): Promise<boolean> {
  const seat = { run_id: run.id, limit: run.max_concurrent };
  const lane = await changeLane(table, run, (newest) =>
    seats(newest, run) || roomIn(newest, run) <= 0 ? undefined : { seats: [...newest.seats, seat] },
  );
  return seats(lane, run) || ((await dropStaleSeats(table, run, lane)) && takeSeat(table, run));
}

/** The runs that have waited longest. */
async function nextInLine(table: Table, run: RunItem, count: number): Promise<RunItem[]> {
  const next: RunItem[] = [];
  const query = { index: 'by_activity', partition: waitingPartition(run), only: ['id'] as string[] } as const;
  for (const { id } of count > 0 ? await table.collect<RunItem>(query, count + STALE_ENTRIES_MAX) : []) {
    const other = await getRun(table, run.account_id, id);
    if (other && isWaiting(other) && next.push(other) === count) break;
  }
  return next;
}

/**
 * Gives up a seat, and gives the runs that may now have one. `end` is called if the sandbox is owed an ending, by this
 * run or an earlier one, and no other run has it or waits for it.
 */
export async function leaveSeat(
  table: Table,
  run: RunItem,
  owes: Ending | undefined,
  end: (ending: Ending) => Promise<void>,
): Promise<RunItem[]> {
  await dropStaleSeats(table, run, await getLane(table, run));
  let lane = await changeLane(table, run, (newest) => {
    if (!seats(newest, run)) return undefined;
    const owed = newest.owed === 'destroy' ? newest.owed : (owes ?? newest.owed);
    return owed && newest.seats.length === 1 ? { owed, closing: true } : { owed, seats: without(newest, run.id) };
  });
  if (lane.owed && seats(lane, run)) {
    const hasWaiter = (await nextInLine(table, run, 1)).length > 0;
    if (!hasWaiter) await end(lane.owed);
    lane = await changeLane(table, run, (newest) =>
      seats(newest, run) ? { seats: [], closing: undefined, owed: hasWaiter ? newest.owed : undefined } : undefined,
    );
  }
  return nextInLine(table, run, roomIn(lane, run));
}
