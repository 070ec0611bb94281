// The report, as Markdown tables that read well in a terminal too.
import type { Figures, Summary } from './samples.ts';
import { type Result, resultsOf } from './targets.ts';

const UNITS: [ending: RegExp, unit: string][] = [
  [/mb_per_s$/, ' MB/s'],
  [/_per_s$/, ' a second'],
  [/(^|_)ms$/, ' ms'],
  [/(^|_)us$/, ' µs'],
  [/_mib$/, ' MiB'],
  [/_bytes$/, ' bytes'],
];
const CPU = /_cpu_ms$/;

function figure(value: number): string {
  return value.toLocaleString('en-US', { maximumFractionDigits: Math.abs(value) < 100 ? 1 : 0 });
}

/** The median, and the p95 in brackets. */
function quantity({ median, p95, samples }: Summary, name: string): string {
  const unit = UNITS.find(([ending]) => ending.test(name))?.[1] ?? '';
  return `${figure(median)}${unit}${samples.length > 1 ? ` (${figure(p95)})` : ''}`;
}

function verdict({ value, target }: Result): string[] {
  if (!target) return ['', ''];
  const [wanted, isMet] =
    'atMost' in target
      ? [`at most ${target.atMost}`, value <= target.atMost]
      : [`at least ${target.atLeast}`, value >= target.atLeast];
  return [wanted, isMet ? 'Met' : '**Missed**'];
}

/** Empty without rows. */
function table(heads: string[], rows: string[][]): string {
  if (rows.length === 0) return '';
  const widths = heads.map((head, column) => Math.max(head.length, ...rows.map((row) => row[column]?.length ?? 0)));
  const line = (cells: string[]): string =>
    `| ${widths.map((width, column) => (cells[column] ?? '').padEnd(width)).join(' | ')} |`;
  return [heads, widths.map((width) => '-'.repeat(width)), ...rows].map(line).join('\n');
}

/** The medians of the figures that `isShown` picks, with a column for each. */
function medians(title: string, trials: [string, Figures[string]][], isShown: (name: string) => boolean): string {
  const names = [...new Set(trials.flatMap(([, summaries]) => Object.keys(summaries)))].filter(isShown);
  const rows = trials.map(([trial, summaries]) => [
    trial,
    ...names.map((name) => (summaries[name] ? figure(summaries[name].median) : '')),
  ]);
  return table([title, ...names.map((name) => name.replace(/(_cpu)?_ms$/, ''))], rows);
}

/** Where the time of each start went, then the other trials, and last the rows with their targets. */
export function formatReport(figures: Figures): string {
  const starts = Object.entries(figures).filter(([, summaries]) => 'command_ms' in summaries);
  const others = Object.entries(figures).flatMap(([trial, summaries]) => {
    const [first, ...rest] = Object.entries(summaries);
    if (!first || 'command_ms' in summaries) return [];
    const [name, summary] = first;
    const shown = rest.map(([other, { median }]) => `${other}=${median}`).join(' ');
    return [[trial, name, `${summary.samples.length}`, quantity(summary, name), shown]];
  });
  const [ratios, quantities]: [string[][], string[][]] = [[], []];
  for (const result of resultsOf(figures)) {
    const { row, figure: name, measured, against, value, overheadMs } = result;
    const first = [`\`${row}\``, quantity(measured, name)];
    const overhead = overheadMs === undefined ? '' : `${figure(overheadMs)} ms`;
    if (against) ratios.push([...first, quantity(against, name), overhead, value.toFixed(3), ...verdict(result)]);
    else quantities.push([...first, ...verdict(result)]);
  }
  return [
    medians('Start', starts, (name) => !CPU.test(name)),
    medians('CPU time, ms', starts, (name) => CPU.test(name)),
    table(['Trial', 'Figure', 'Runs', 'Median (p95)', 'Other medians'], others),
    table(['Row', 'Measured', 'Target', 'Verdict'], quantities),
    table(['Row', 'Measured', 'Against', 'Overhead', 'Ratio', 'Target', 'Verdict'], ratios),
  ]
    .filter(Boolean)
    .join('\n\n');
}
