import type { Context, Hono } from 'hono';
import { sleep } from '../../shared/async.ts';
import { HOST_BUCKET_ROUTES } from '../../shared/buckets/host-routes.ts';
import type { TorporError } from '../../shared/errors.ts';
import { ndjson } from '../../shared/http/answers.ts';
import { serve } from '../../shared/http/route.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { CopyFrame, CopyResult } from '../../shared/wire/disks.ts';
import type { Admission } from '../http/connections.ts';
import type { Buckets } from './buckets.ts';

const PROGRESS_EVERY_MS = SECOND_MS;

async function* framesOf(progress: CopyResult, ending: Promise<CopyFrame>): AsyncGenerator<CopyFrame[]> {
  for (;;) {
    const last = await Promise.race([ending, sleep(PROGRESS_EVERY_MS)]);
    const { files, bytes, skipped_count } = progress;
    yield [last || { type: 'progress', files, bytes, skipped_count }];
    if (last) return;
  }
}

export function bucketRoutes(app: Hono, { ticketed, admit }: Omit<Admission, 'hostedOf'>): void {
  const bucketsOf = (c: Context): { buckets: Buckets } => ({ buckets: ticketed(c).buckets });

  serve(app, HOST_BUCKET_ROUTES.flush, bucketsOf, async ({ c, buckets, body }) => {
    const { visit } = admit(c);
    return { flush_error: await visit.finish(() => buckets.flushMount(visit.guest, body.mount_id, body.force)) };
  });

  serve(app, HOST_BUCKET_ROUTES.copy, bucketsOf, ({ c, buckets, query, body }) => {
    const { progress, done } = buckets.copies.begin(admit(c), body);
    if (!query.stream) return done;
    const ending = done.then(
      (result): CopyFrame => ({ type: 'done', ...result }),
      ({ message, code }: TorporError): CopyFrame => ({ type: 'error', error: message, code }),
    );
    return ndjson(framesOf(progress, ending));
  });
}
