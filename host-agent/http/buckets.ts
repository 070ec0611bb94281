import { sleep } from '../../shared/async.ts';
import type { TorporError } from '../../shared/errors.ts';
import { type CopyFrame, type CopyProgress, encodeFrame } from '../../shared/protocols/host/frames.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { type Handlers, inGuest, streamed } from './handlers.ts';

const PROGRESS_EVERY_MS = SECOND_MS;

async function* framesOf(progress: CopyProgress, ending: Promise<CopyFrame>): AsyncGenerator<Buffer> {
  for (;;) {
    const last = await Promise.race([ending, sleep(PROGRESS_EVERY_MS)]);
    const { files, bytes, skipped_count } = progress;
    yield encodeFrame(last || { progress: { files, bytes, skipped_count } });
    if (last) return;
  }
}

export const bucketHandlers = {
  flushMount: inGuest(async ({ hosted, access }, { mountId, force }) => ({
    problem: await access.finish(() => hosted.buckets.flushMount(access.guest, mountId, force)),
  })),

  copy: inGuest(async (call, order) => {
    const { progress, done } = call.hosted.buckets.copies.begin(call, order);
    const ending = done.then(
      (result): CopyFrame => ({ result }),
      ({ code, message, details }: TorporError): CopyFrame => ({ refusal: { code, message, details } }),
    );
    return streamed(framesOf(progress, ending));
  }),
} satisfies Partial<Handlers>;
