import { invalid } from '../../../shared/errors.ts';
import { DAY_MS, HOUR_MS } from '../../../shared/units.ts';
import type { Bucket, WindowQuery } from '../../../shared/wire/usage.ts';
import type { Window } from '../store/day-pages.ts';

/** Keeps an answer well below the 6 MB that Lambda can return. A year by the hour fits. */
export const ROWS_MAX = 10_000;

const BUCKET_MS: Record<Bucket, number> = { hour: HOUR_MS, day: DAY_MS };

/** The window that a query asks for. `to` defaults to `now`. */
export function windowOf(query: WindowQuery, now: number, defaultFrom: (to: number) => number): Window {
  const to = query.to ?? Math.max(now, query.from ?? 0);
  const from = query.from ?? Math.min(to, Math.max(0, defaultFrom(to)));
  if (from > to) throw invalid('from', 'must not be later than to');
  return { from, to };
}

/** A window cut at every UTC hour or midnight. Without a bucket it stays whole. */
export function cut({ from, to }: Window, bucket: Bucket | undefined): Window[] {
  if (!bucket) return [{ from, to }];
  const size = BUCKET_MS[bucket];
  if ((to - from) / size > ROWS_MAX) throw invalid('bucket', `gives more than ${ROWS_MAX} rows: shorten the window`);
  const parts: Window[] = [];
  for (let at = from; at < to; at = bucketStart(at, bucket) + size) {
    parts.push({ from: at, to: Math.min(to, bucketStart(at, bucket) + size) });
  }
  return parts;
}

export function bucketStart(at: number, bucket: Bucket): number {
  return at - (at % BUCKET_MS[bucket]);
}
