import { say } from '../cli/terminal.ts';
import { sleep } from '../shared/async.ts';

/** Lets the clean-up of one run end before the next is timed. */
const SETTLE_MS = 150;

/** What one run showed, by name. The unit ends the name. */
export type Sample = Record<string, number>;

export interface Summary {
  median: number;
  p95: number;
  samples: number[];
}

/** By trial, and then by the names in its samples. */
export type Figures = Record<string, Record<string, Summary>>;

export type Trials = Record<string, () => Promise<Sample>>;

function rounded(value: number): number {
  return Math.round(value * 10) / 10;
}

export function summarise(samples: Sample[]): Record<string, Summary> {
  const names = new Set(samples.flatMap(Object.keys));
  const summaries = [...names].map((name) => {
    const values = samples.map((sample) => rounded(sample[name] ?? 0));
    const sorted = values.toSorted((a, b) => a - b);
    const rank = (place: number): number => sorted[Math.ceil(place) - 1] as number;
    const median = rounded((rank(sorted.length / 2) + rank((sorted.length + 1) / 2)) / 2);
    return [name, { median, p95: rank(0.95 * sorted.length), samples: values }];
  });
  return Object.fromEntries(summaries);
}

/** The summaries of several trials, as if their samples were of one. */
export function pooled(trials: Record<string, Summary>[]): Record<string, Summary> {
  const samplesOf = (summaries: Record<string, Summary>): Sample[] =>
    (Object.values(summaries)[0]?.samples ?? []).map((_, run) =>
      Object.fromEntries(Object.entries(summaries).map(([name, { samples }]) => [name, samples[run] as number])),
    );
  return summarise(trials.flatMap(samplesOf));
}

/** Runs each trial once a round, so that a change in the machine's speed falls on all alike. */
export async function interleave(rounds: number, trials: Trials): Promise<Figures> {
  const samples = new Map(Object.keys(trials).map((name): [string, Sample[]] => [name, []]));
  for (let round = 1; round <= rounds; round++) {
    for (const [name, trial] of Object.entries(trials)) {
      const sample = await trial();
      samples.get(name)?.push(sample);
      const shown = Object.entries(sample).map(([key, value]) => `${key}=${rounded(value)}`);
      say(`${name} ${round}/${rounds}: ${shown.join(' ')}`);
    }
  }
  return Object.fromEntries([...samples].map(([name, all]) => [name, summarise(all)]));
}

export function settle(): Promise<void> {
  return sleep(SETTLE_MS);
}

export async function timeMs(work: () => Promise<unknown>): Promise<number> {
  const startedAt = performance.now();
  await work();
  return performance.now() - startedAt;
}

/** A view's `timings_ms` as part of a sample. */
export function phasesOf(timings: Record<string, number> = {}): Sample {
  return Object.fromEntries(Object.entries(timings).map(([phase, ms]) => [`${phase}_ms`, ms]));
}
