import { expect, test } from 'vitest';
import { formatReport } from '../../bench/report.ts';
import { pooled, summarise } from '../../bench/samples.ts';
import { overheadsOf, ratiosOf } from '../../bench/targets.ts';

const trial = (ms) => summarise([{ ms }]);
const lastCells = (figures) =>
  formatReport(figures)
    .split('\n')
    .at(-1)
    .split('|')
    .slice(1, -1)
    .map((cell) => cell.trim());

test.each([
  ['create_vs_floor', { create: trial(1250), create_floor: trial(1000) }, '1.250', 'Met'],
  ['create_vs_floor', { create: trial(1250.3), create_floor: trial(1000) }, '1.250', '**Missed**'],
  ['eager_vs_cross_host', { eager: trial(10_000), cross_host: trial(1000) }, '10.000', 'Met'],
  ['eager_vs_cross_host', { eager: trial(9997), cross_host: trial(1000) }, '9.997', '**Missed**'],
])('%s is judged before it is rounded (%#)', (row, figures, shown, verdict) => {
  const cells = lastCells(figures);
  expect([cells[0], cells[4], cells.at(-1)]).toEqual([`\`${row}\``, shown, verdict]);
});

test('a row without a baseline is judged by its own median', () => {
  const figures = { pause_after_delete: summarise([{ ms: 900, stored_mib: 32.5 }]) };
  expect(ratiosOf(figures)).toEqual({ stored_after_delete_mib: 32.5 });
  expect(lastCells(figures)).toEqual(['`stored_after_delete_mib`', '32.5 MiB', 'at most 32', '**Missed**']);
});

test('a row whose baseline has not run is left out, and only a floor gives an overhead', () => {
  const figures = { create: trial(700), same_host: trial(800), resume_floor: trial(500), cross_host: trial(1200) };
  expect(ratiosOf(figures)).toEqual({ resume_vs_floor: 1.6, cross_host_vs_same_host: 1.5 });
  expect(overheadsOf(figures)).toEqual({ resume_vs_floor: 300 });
});

test('pooled trials have the median of all their runs, and not of their medians', () => {
  const all = pooled([summarise([{ ms: 1 }, { ms: 2 }, { ms: 3 }]), trial(100)]);
  expect(all.ms).toEqual({ median: 2.5, p95: 100, samples: [1, 2, 3, 100] });
});
