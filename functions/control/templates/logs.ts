import { sleep } from '../../../shared/async.ts';
import { timestamp } from '../../../shared/time.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import type { TemplateLogFrame, TemplateLogQuery } from '../../../shared/wire/templates.ts';
import type { Caller } from '../caller.ts';
import { readLog } from '../store/template-logs.ts';
import { getTemplate, isUnderway, type TemplateItem } from '../store/templates.ts';

const LOOK_EVERY_MS = 250;
/** Well inside the time for which clients and proxies put up with a silent answer. */
const HEARTBEAT_AFTER_MS = 15 * SECOND_MS;

/** A build's log, in batches. With `follow` it goes on until the build has ended, and says how. */
export async function* logFrames(
  { table, signal }: Caller,
  seen: TemplateItem,
  { follow, attempt: wanted, after = 0 }: TemplateLogQuery,
): AsyncGenerator<TemplateLogFrame[]> {
  let item: TemplateItem | undefined = seen;
  let chunks = 0;
  let seq = 0;
  let sentAt = Number.NEGATIVE_INFINITY;
  while (item && !item.deleted_at) {
    for await (const { attempt, lines } of readLog(table, item, chunks)) {
      chunks++;
      const frames = lines.map(([at, level, line]) => ({ seq: ++seq, ts: timestamp(at), level, line, attempt }));
      const shown = frames.filter((frame) => frame.seq > after && (!wanted || attempt === wanted));
      if (shown.length > 0) sentAt = performance.now();
      yield shown;
    }
    if (!follow) return;
    if (!isUnderway(item)) return yield [{ final: true, status: item.status, reason: item.reason }];
    if (performance.now() - sentAt > HEARTBEAT_AFTER_MS) {
      sentAt = performance.now();
      yield [{ hb: true }];
    }
    await sleep(LOOK_EVERY_MS);
    if (signal.aborted) return;
    item = await getTemplate(table, item.id);
  }
  yield [{ final: true, status: 'failed', reason: 'The template was deleted.' }];
}
