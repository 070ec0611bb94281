import type { Figures } from './samples.ts';

/** A trial, and a name in its samples. */
type Source = readonly [trial: string, name: string];
type Target = { atMost: number } | { atLeast: number };

const RATIOS: Record<string, { of: Source; to: Source; target: Target }> = {
  create_vs_floor: { of: ['create', 'ms'], to: ['create_floor', 'ms'], target: { atMost: 1.25 } },
  resume_vs_floor: { of: ['same_host', 'ms'], to: ['resume_floor', 'ms'], target: { atMost: 1.25 } },
  cross_host_vs_same_host: { of: ['cross_host', 'ms'], to: ['same_host', 'ms'], target: { atMost: 2 } },
  first_cross_host_vs_same_host: { of: ['first_cross_host', 'ms'], to: ['same_host', 'ms'], target: { atMost: 2 } },
  eager_vs_cross_host: { of: ['eager', 'ms'], to: ['cross_host', 'ms'], target: { atLeast: 10 } },
  cross_host_2gib_vs_200mib: { of: ['cross_host', 'ms'], to: ['cross_host_200mib', 'ms'], target: { atMost: 1.2 } },
  pause_2gib_vs_empty: { of: ['pause_2gib', 'ms'], to: ['pause_empty', 'ms'], target: { atMost: 1.5 } },
  exec_vs_direct: { of: ['exec', 'ms'], to: ['exec_direct', 'ms'], target: { atMost: 1.2 } },
  guest_disk_vs_plain_file: {
    of: ['disk', 'read_mb_per_s'],
    to: ['disk_plain', 'read_mb_per_s'],
    target: { atLeast: 0.8 },
  },
  sync_vs_tar: { of: ['sync_first', 'ms'], to: ['sync_tar', 'ms'], target: { atMost: 2 } },
  sync_vs_tenth: { of: ['sync_first', 'ms'], to: ['sync_first_tenth', 'ms'], target: { atMost: 12 } },
  eight_forks_vs_one: { of: ['fork_memory', 'eight_mib'], to: ['fork_memory', 'one_mib'], target: { atMost: 2 } },
  ...Object.fromEntries(
    ['get', 'list', 'whoami', 'metrics', 'placement', 'sweep'].map((call) => [
      `scale_${call}_vs_tenth`,
      { of: [`scale_${call}_full`, 'us'], to: [`scale_${call}_tenth`, 'us'], target: { atMost: 1.5 } } as const,
    ]),
  ),
};

/** From the soak's early readings to its late ones, which are 40,000 calls apart. */
const SOAK_GROWTH_MAX = { memory_mib: 16, descriptors: 8, disk_mib: 8 };

const LIMITS: [Source, number][] = [
  [['pause_2gib', 'uploaded_mib'], 32],
  [['idle_pause', 'uploaded_mib'], 8],
  [['live_fork', 'freeze_ms'], 250],
  [['host_with_30', 'agent_mib'], 300],
  [['paused_forks_100', 'ms'], 2000],
  [['sync_rescan', 'content_bytes'], 0],
  [['sync_edit_local', 'ms'], 1000],
  [['sync_edit_remote', 'ms'], 1000],
  ...['dynamodb', 'sqs', 's3', 'api'].flatMap((part) =>
    Object.entries(SOAK_GROWTH_MAX).map(([name, max]): [Source, number] => [[`soak_${part}_growth`, name], max]),
  ),
];

/** The ratios of medians whose trials have run. They stay exact, since rounding could turn a miss into a pass. */
export function ratiosOf(figures: Figures): Record<string, number> {
  const ratios = Object.entries(RATIOS).flatMap(([key, { of, to }]) => {
    const [above, below] = [of, to].map(([trial, name]) => figures[trial]?.[name]?.median);
    return above === undefined || below === undefined ? [] : [[key, above / below]];
  });
  return Object.fromEntries(ratios);
}

function verdict(value: number, target: Target): string[] {
  if ('atMost' in target) return [`at most ${target.atMost}`, value <= target.atMost ? 'met' : 'MISSED'];
  return [`at least ${target.atLeast}`, value >= target.atLeast ? 'met' : 'MISSED'];
}

function table(rows: string[][]): string {
  const width = (column: number): number => Math.max(...rows.map((row) => row[column]?.length ?? 0));
  return rows
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(width(column)))
        .join('  ')
        .trimEnd(),
    )
    .join('\n');
}

/** Each trial's first figure with its p95 and the medians of its others, and then the targets. */
export function formatReport(figures: Figures): string {
  const trials = Object.entries(figures).flatMap(([trial, summaries]) => {
    const [first, ...others] = Object.entries(summaries);
    if (!first) return [];
    const [name, { median, p95, samples }] = first;
    const rest = others.map(([other, summary]) => `${other}=${summary.median}`).join(' ');
    return [[trial, name, `${samples.length}`, `${median}`, `${p95}`, rest]];
  });
  const ratios = ratiosOf(figures);
  const targets = Object.entries(RATIOS).flatMap(([key, { target }]) => {
    const ratio = ratios[key];
    return ratio === undefined ? [] : [[key, ratio.toFixed(3), ...verdict(ratio, target)]];
  });
  const limits = LIMITS.flatMap(([[trial, name], atMost]) => {
    const median = figures[trial]?.[name]?.median;
    return median === undefined ? [] : [[`${trial} ${name}`, `${median}`, ...verdict(median, { atMost })]];
  });
  return [
    table([['Trial', 'Figure', 'Runs', 'Median', 'p95', 'Other medians'], ...trials]),
    table([['Row', 'Result', 'Target'], ...targets, ...limits]),
  ].join('\n\n');
}
