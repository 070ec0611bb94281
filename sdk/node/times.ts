// The modification times of a copied folder. Into an empty folder they are kept. A folder with files may hold outputs
// that were built after a source was edited, and with its own time that source would look built to `make`. So there the
// files get the present time, in their old order, which keeps a stale output that comes along stale.
import { lstat, readdir } from 'node:fs/promises';
import { join } from 'node:path';

/** A million files span two seconds. */
const STEP_MS = 0.002;

/** The time that each file gets, for the times that they had. `nowMs` is by the clock of the target's machine. */
export function timesOnArrival(timesMs: number[], nowMs: number, isMerge: boolean): (timeMs: number) => number {
  // A file from the future would make every edit look older than it.
  if (!isMerge && timesMs.every((timeMs) => timeMs <= nowMs)) return (timeMs) => timeMs;
  const ranks = new Map([...new Set(timesMs)].sort((one, other) => one - other).map((timeMs, rank) => [timeMs, rank]));
  return (timeMs) => nowMs + (ranks.get(timeMs) ?? ranks.size) * STEP_MS;
}

/** The times of the files below a local folder. Links are not followed. */
export async function timesIn(folder: string, timesMs: number[] = []): Promise<number[]> {
  for (const name of await readdir(folder)) {
    // The packing reports an entry that has gone, or whose name is not UTF-8.
    const stats = await lstat(join(folder, name)).catch(() => undefined);
    if (stats?.isDirectory()) await timesIn(join(folder, name), timesMs);
    else if (stats?.isFile()) timesMs.push(stats.mtimeMs);
  }
  return timesMs;
}
