import { SECOND_MS } from '../shared/units.ts';
import type { Figures } from './samples.ts';

/** The groups of rows that measure what it shows. */
export const CHART_GROUPS = ['resume', 'unrecorded', 'eager'];

const [TORPOR, BASELINE, INK] = ['#2f6fde', '#9aa3af', '#1f2933'];
const BARS = [
  ['resume_floor', 'Bare VMM, local files', BASELINE],
  ['same_host', 'Torpor, same host', TORPOR],
  ['cross_host', 'Torpor, another host', TORPOR],
  ['first_cross_host', 'Torpor, another host, first resume', TORPOR],
  ['unrecorded_import_same_host', 'A new Python import, same host', TORPOR],
  ['unrecorded_import_cross_host', 'A new Python import, another host', TORPOR],
  ['eager', 'Download first, another host', BASELINE],
] as const;
const [WIDTH, LEFT, RIGHT, TOP, ROW, BAR] = [800, 260, 70, 70, 34, 20];

/** The resume times as an SVG bar chart. */
export function resumeChart(figures: Figures): string {
  const bars = BARS.map(([trial, label, colour]) => {
    const summary = figures[trial]?.ms;
    if (!summary) throw new Error(`The chart needs the trial ${trial}.`);
    return { label, colour, ...summary };
  });
  const scale = (WIDTH - LEFT - RIGHT) / Math.max(...bars.map(({ p95 }) => p95));
  const x = (ms: number): number => Math.round(LEFT + ms * scale);
  const rows = bars.map(({ label, colour, median, p95 }, index) => {
    const y = TOP + index * ROW;
    return `  <text x="${LEFT - 10}" y="${y + 15}" text-anchor="end">${label}</text>
  <rect x="${LEFT}" y="${y}" width="${x(median) - LEFT}" height="${BAR}" fill="${colour}"/>
  <path d="M${x(median)} ${y + BAR / 2}H${x(p95)}m0 -5v10" stroke="${INK}"/>
  <text x="${x(p95) + 8}" y="${y + 15}" font-weight="bold">${(median / SECOND_MS).toFixed(2)} s</text>`;
  });
  const height = TOP + bars.length * ROW + 6;
  return `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${height}" role="img" font-family="sans-serif" font-size="14" fill="${INK}">
  <title>Time from resume to the end of the first command</title>
  <rect width="${WIDTH}" height="${height}" fill="#fff"/>
  <text x="16" y="28" font-size="17" font-weight="bold">From resume to the end of the first command</text>
  <text x="16" y="49">2 GiB of files and a 256 MiB process. The command is a cat, unless named. Bars are medians; lines reach the p95.</text>
${rows.join('\n')}
</svg>
`;
}
