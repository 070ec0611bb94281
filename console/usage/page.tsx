import { useState } from 'preact/hooks';
import type { Torpor } from '../../sdk/index.ts';
import { duration } from '../../shared/figures.ts';
import { DAY_MS, HOUR_MS, SECOND_MS } from '../../shared/units.ts';
import { bytes, credits, visible } from '../format.ts';
import { useLive } from '../live.ts';
import { Button, Choice } from '../parts/controls.tsx';
import { runAction } from '../parts/overlays.tsx';
import { Empty, Loaded } from '../parts/states.tsx';
import { Stat, Text } from '../parts/text.tsx';
import { sandboxLink, useTitle } from '../route.ts';
import { loadSandboxes } from '../sandboxes/load.ts';
import { Chart } from './chart.tsx';
import { COLOURS, columnsOf, type Group, groupsOf } from './series.ts';

const EVERY_MS = 15 * SECOND_MS;
const GROUPS_LISTED = 50;

const BY_HOUR = {
  bucket: 'hour',
  bucketMs: HOUR_MS,
  format: { weekday: 'short', hour: '2-digit', minute: '2-digit', hourCycle: 'h23' },
} as const;
const BY_DAY = {
  bucket: 'day',
  bucketMs: DAY_MS,
  format: { month: 'short', day: 'numeric', timeZone: 'UTC' },
} as const;
const RANGES = {
  '24 hours': { ...BY_HOUR, count: 24 },
  '7 days': { ...BY_DAY, count: 7 },
  '30 days': { ...BY_DAY, count: 30 },
};
type Range = keyof typeof RANGES;

/** The range's buckets, of which the last is the present one. */
function queryFor(range: Range, group_by: string) {
  const { bucket, bucketMs, count } = RANGES[range];
  return { from: new Date((Math.floor(Date.now() / bucketMs) - count + 1) * bucketMs).toISOString(), bucket, group_by };
}

function save(name: string, content: Blob): void {
  const href = URL.createObjectURL(content);
  Object.assign(document.createElement('a'), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

function GroupTable({ groups, by, names }: { groups: Group[]; by: string; names: Map<string, string> }) {
  return (
    <div class="card flush">
      <table aria-label="Usage by group">
        <thead>
          <tr>
            <th>{groups.length > GROUPS_LISTED ? `The dearest ${GROUPS_LISTED} of ${groups.length}` : 'Group'}</th>
            <th class="number">Running</th>
            <th class="number optional">vCPU time</th>
            <th class="number">Credits</th>
          </tr>
        </thead>
        <tbody>
          {groups.slice(0, GROUPS_LISTED).map(({ key, ...group }, rank) => (
            <tr key={key}>
              <td class="wraps">
                <span class={`swatch colour-${Math.min(rank, COLOURS)}`} />
                {key !== null && by === 'sandbox' ? (
                  <a class="name" href={sandboxLink(key)}>
                    {names.get(key) ?? key}
                  </a>
                ) : (
                  <Text>{key ?? 'Without the label'}</Text>
                )}
              </td>
              <td class="number">{duration(group.running_ms)}</td>
              <td class="number optional">{duration(group.vcpu_seconds * SECOND_MS)}</td>
              <td class="number">{credits(group.credits)}</td>
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

export function UsagePage({ torpor }: { torpor: Torpor }) {
  const [range, setRange] = useState<Range>('24 hours');
  const [by, setBy] = useState('sandbox');
  const live = useLive(`${range} ${by}`, (signal) => torpor.usage.get({ ...queryFor(range, by), signal }), EVERY_MS);
  const sandboxes = useLive('names', (signal) => loadSandboxes(torpor, signal), EVERY_MS).value?.all ?? [];
  const labelKeys = [...new Set(sandboxes.flatMap(({ info }) => Object.keys(info.labels ?? {})))].sort();
  const { bucketMs, count, format } = RANGES[range];
  const download = () =>
    runAction(async () => {
      save('usage.csv', new Blob([await torpor.usage.csv(queryFor(range, by))], { type: 'text/csv' }));
      return 'Saved usage.csv.';
    });
  useTitle('Usage');

  return (
    <>
      <div class="row">
        <h1>Usage</h1>
        <div class="row end">
          <Choice label="Range" options={Object.keys(RANGES) as Range[]} value={range} onChange={setRange} />
          <select class="grouping" aria-label="Group" onChange={({ currentTarget }) => setBy(currentTarget.value)}>
            <option value="sandbox">By sandbox</option>
            <option value="shape">By shape</option>
            {labelKeys.map((key) => (
              <option key={key} value={`label:${key}`}>
                By label {visible(key)}
              </option>
            ))}
          </select>
          <Button icon="download" onClick={download}>
            CSV
          </Button>
        </div>
      </div>
      <Loaded live={live}>
        {({ rows = [], ...usage }) => {
          const groups = groupsOf(rows);
          return (
            <>
              <dl class="card stats">
                <Stat name="Spent" unit="credits">
                  {credits(usage.credits)}
                </Stat>
                <Stat name="Running">{duration(usage.running_ms)}</Stat>
                <Stat name="vCPU time">{duration(usage.vcpu_seconds * SECOND_MS)}</Stat>
                <Stat name="In the bucket now">{bytes(usage.stored_bytes)}</Stat>
              </dl>
              {groups.length === 0 ? (
                <Empty icon="chart" title={`Nothing ran in these ${range}`}>
                  <p>A sandbox is metered only while it runs.</p>
                </Empty>
              ) : (
                <>
                  <Chart
                    columns={columnsOf(rows, groups, Date.parse(usage.from), count, bucketMs)}
                    nameOf={(from) => new Date(from).toLocaleString(undefined, format)}
                  />
                  <GroupTable groups={groups} by={by} names={new Map(sandboxes.map(({ id, name }) => [id, name]))} />
                </>
              )}
            </>
          );
        }}
      </Loaded>
    </>
  );
}
