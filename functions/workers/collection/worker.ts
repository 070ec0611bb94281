import { Bucket } from '../../../shared/aws/bucket.ts';
import type { Key } from '../../../shared/aws/table.ts';
import { integerSetting, requiredSetting, serviceAddress } from '../../../shared/config.ts';
import { log } from '../../../shared/log.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import type { Services } from '../../control/services.ts';
import type { Store } from './objects.ts';
import { collectAll, type PassReport, type Position } from './pass.ts';

export const EVERY_MS = Math.max(1, integerSetting('TORPOR_COLLECT_EVERY_SECONDS', 300)) * SECOND_MS;

const POSITION_KEY: Key = { pk: 'COLLECTION', sk: 'POSITION' };

export function configuredGraceMs(): number {
  return integerSetting('TORPOR_COLLECT_GRACE_SECONDS', 3600) * SECOND_MS;
}

/** Carries on the pass that the last run left, for about `budgetMs`. The run after a complete pass starts a new one. */
export async function collectFor(store: Store, budgetMs: number, graceMs: number): Promise<PassReport> {
  const { table } = store;
  const report = await collectAll(store, {
    graceMs,
    deadline: Date.now() + budgetMs,
    from: await table.get<Position>(POSITION_KEY),
    onProgress: async (position) => void (await table.put({ ...POSITION_KEY, ...position })),
  });
  if (report.complete) await table.delete(POSITION_KEY);
  return report;
}

export async function runCollection({ table }: Services): Promise<Omit<PassReport, 'lineages'>> {
  const budgetMs = integerSetting('TORPOR_COLLECT_RUN_SECONDS', 120) * SECOND_MS;
  const bucket = new Bucket(serviceAddress('s3'), requiredSetting('TORPOR_BUCKET'));
  try {
    const { lineages, ...totals } = await collectFor({ table, bucket }, budgetMs, configuredGraceMs());
    for (const { lineage, outcome, reason } of lineages) {
      if (outcome === 'refused') log.error('refused to collect a lineage; run torpor verify', { lineage, reason });
      if (outcome === 'failed') log.warn('could not collect a lineage', { lineage, reason });
    }
    if (totals.deleted.objects + totals.compacted.objects > 0) log.info('collected', totals);
    return totals;
  } finally {
    bucket.close();
  }
}
