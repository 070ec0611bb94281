import { isSharedLineage } from '../../../shared/snapshots/keys.ts';
import { type CollectOptions, collectLineage, type LineageReport } from './lineage.ts';
import { type Amount, addAmounts, type LineageObject, listLineages, NOTHING, type Store } from './objects.ts';

const LINEAGES_AT_ONCE = 8;
/** Dependants before what they depend on, so that one pass can free a sandbox, its base and the base's image. */
const STAGES = ['', 'base-', 'asset-'] as const;

/** How far a pass over the bucket has come. */
export interface Position {
  /** What the names of this stage's lineages start with. It is empty for those of sandboxes. */
  stage: (typeof STAGES)[number];
  after?: string;
}

export interface PassOptions extends CollectOptions {
  /** @default the beginning */
  from?: Position;
  /** Is told of each step forward. */
  onProgress?(position: Position): Promise<void>;
  /** @default collectLineage */
  visit?: typeof collectLineage;
}

export interface PassReport {
  /** `false` if the deadline came first. */
  complete: boolean;
  examined: number;
  deleted: Amount;
  waiting: Amount;
  compacted: Amount;
  /** Those in which there was something to do, or trouble. */
  lineages: LineageReport[];
}

async function* groupsOf(
  { bucket }: Store,
  { stage, after }: Position,
): AsyncGenerator<{ lineage: string; objects: LineageObject[] }[]> {
  let group = [];
  for await (const listed of listLineages(bucket, stage, after)) {
    if (stage === '' && isSharedLineage(listed.lineage)) continue;
    if (group.push(listed) < LINEAGES_AT_ONCE) continue;
    yield group;
    group = [];
  }
  if (group.length > 0) yield group;
}

function count(pass: PassReport, report: LineageReport): void {
  const amounts = ['deleted', 'waiting', 'compacted'] as const;
  pass.examined++;
  for (const amount of amounts) pass[amount] = addAmounts(pass[amount], report[amount]);
  const wentWell = report.outcome === 'unchanged' || report.outcome === 'collected';
  if (!wentWell || amounts.some((amount) => report[amount].objects > 0)) pass.lineages.push(report);
}

/** Collects every lineage in the bucket, or as many as the deadline allows. It always does some. */
export async function collectAll(store: Store, options: PassOptions): Promise<PassReport> {
  const { from = { stage: '' }, deadline = Number.POSITIVE_INFINITY, visit = collectLineage } = options;
  const pass: PassReport = {
    complete: false,
    examined: 0,
    deleted: NOTHING,
    waiting: NOTHING,
    compacted: NOTHING,
    lineages: [],
  };
  for (const stage of STAGES.slice(STAGES.indexOf(from.stage))) {
    for await (const group of groupsOf(store, stage === from.stage ? from : { stage })) {
      if (pass.examined > 0 && Date.now() > deadline) return pass;
      const reports = await Promise.all(group.map(({ lineage, objects }) => visit(store, lineage, objects, options)));
      for (const report of reports) count(pass, report);
      await options.onProgress?.({ stage, after: group.at(-1)?.lineage });
    }
  }
  return { ...pass, complete: true };
}
