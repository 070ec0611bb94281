import { collectLineage, type LineageReport } from '../../functions/workers/collection/lineage.ts';
import type { Amount } from '../../functions/workers/collection/objects.ts';
import { collectAll, type PassReport } from '../../functions/workers/collection/pass.ts';
import { COLLECTOR_LEASE_MS } from '../../functions/workers/collection/record.ts';
import { configuredGraceMs } from '../../functions/workers/collection/worker.ts';
import { poll } from '../../shared/async.ts';
import { counted, size } from '../../shared/figures.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { print } from '../client/output.ts';
import { EXIT_DAMAGE, EXIT_UNFINISHED } from './exit-codes.ts';
import { openStore } from './open-store.ts';

/** Long enough for the lease of a collector that died to run out. */
const BUSY_WAIT = { timeoutMs: COLLECTOR_LEASE_MS + 5 * SECOND_MS, intervalMs: 200 };

/** The scheduled worker passes over a lineage that another collector has. Someone at a terminal wants it done. */
async function collectWhenFree(...visit: Parameters<typeof collectLineage>): Promise<LineageReport> {
  const unlessBusy = async (): Promise<LineageReport | undefined> => {
    const report = await collectLineage(...visit);
    return report.outcome === 'busy' ? undefined : report;
  };
  return (await poll(unlessBusy, BUSY_WAIT)) ?? collectLineage(...visit);
}

function objects({ objects: count, bytes }: Amount): string {
  return `${counted(count, 'object')} (${size(bytes)})`;
}

function describe(pass: PassReport, troubled: LineageReport[], dryRun: boolean): string[] {
  const [deleted, compacted] = dryRun ? ['Would delete', 'Would compact'] : ['Deleted', 'Compacted'];
  return [
    ...troubled.map(
      ({ lineage, outcome, reason }) => `${lineage} ${outcome}: ${reason ?? 'Another collector has it.'}`,
    ),
    `Examined ${counted(pass.examined, 'lineage')}.`,
    `${deleted} ${objects(pass.deleted)}.`,
    `${compacted} ${counted(pass.compacted.objects, 'pack')} with ${size(pass.compacted.bytes)} dead.`,
    `Within the grace period: ${objects(pass.waiting)}.`,
  ];
}

export async function collectCommand(options: {
  dataDir?: string;
  json?: boolean;
  dryRun?: boolean;
  grace?: number;
}): Promise<void> {
  const { dryRun = false, grace: graceMs = configuredGraceMs() } = options;
  const pass = await collectAll(await openStore(options.dataDir), { graceMs, dryRun, visit: collectWhenFree });
  const troubled = pass.lineages.filter(({ outcome }) => outcome !== 'collected' && outcome !== 'unchanged');
  print(...(options.json ? [JSON.stringify({ dry_run: dryRun, ...pass })] : describe(pass, troubled, dryRun)));
  if (troubled.length > 0) {
    process.exitCode = troubled.some(({ outcome }) => outcome === 'refused') ? EXIT_DAMAGE : EXIT_UNFINISHED;
  }
}
