import { expect, test } from 'vitest';
import { formatReport } from '../../bench/report.ts';

const trial = (median) => ({ ms: { median, p95: median, samples: [median] } });

test.each([
  ['create_vs_floor', { create: trial(1250), create_floor: trial(1000) }, '1.250', 'met'],
  ['create_vs_floor', { create: trial(1253), create_floor: trial(1000) }, '1.253', 'MISSED'],
  ['eager_vs_cross_host', { eager: trial(10_000), cross_host: trial(1000) }, '10.000', 'met'],
  ['eager_vs_cross_host', { eager: trial(9997), cross_host: trial(1000) }, '9.997', 'MISSED'],
])('%s is judged before it is rounded (%#)', (row, figures, shown, verdict) => {
  const cells = formatReport(figures).split('\n').at(-1).split(/ +/);
  expect([cells[0], cells[1], cells.at(-1)]).toEqual([row, shown, verdict]);
});
