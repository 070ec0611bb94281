import { TorporError } from '../../../../shared/errors.ts';
import type { CopyResult, CopyFrame as HostFrame } from '../../../../shared/protocols/host/frames.ts';
import { type DiskItem, disksOf } from '../../../../shared/store/disks.ts';
import { timestamp } from '../../../../shared/time.ts';
import { type CopyFrame, DISK_ROUTES, type DiskView } from '../../../../shared/wire/disks.ts';
import { attach, attachmentsOf, detach } from '../../../control/buckets/attachments.ts';
import { createDisk, diskTrust, folderOf, ownDisk, rotateDisk } from '../../../control/buckets/disks.ts';
import { deleteDisk } from '../../../control/buckets/entries.ts';
import { Guest } from '../../../control/guest/guest.ts';
import { paged } from '../../../control/paging.ts';
import { ownSandbox } from '../../../control/sandboxes/lookup.ts';
import type { AddRoute } from '../../http/context.ts';
import { HOST_LOST, streamFrames } from '../output.ts';

async function* copyFrames(frames: AsyncIterable<HostFrame>): AsyncGenerator<CopyFrame[]> {
  for await (const frame of frames) {
    if ('progress' in frame) yield [{ type: 'progress', ...frame.progress }];
    else if ('result' in frame) yield [{ type: 'done', ...frame.result }];
    else yield [{ type: 'error', error: frame.refusal.message, code: frame.refusal.code }];
  }
}

async function copyResult(frames: AsyncIterable<HostFrame>): Promise<CopyResult> {
  for await (const frame of frames) {
    if ('result' in frame) return frame.result;
    if ('refusal' in frame) throw new TorporError(frame.refusal.code, frame.refusal.message, frame.refusal.details);
  }
  throw new Error('A copy ended without a result.');
}

function diskView({ id, name, config, sub_path, role_arn, created_at, rotated_at }: DiskItem): DiskView {
  const times = { created_at: timestamp(created_at), rotated_at: timestamp(rotated_at) };
  return { id, name, kind: 's3', config, sub_path, role_arn, ...times };
}

export function diskRoutes(add: AddRoute): void {
  add(DISK_ROUTES.create, async ({ caller, body }) => diskView(await createDisk(caller, body)));

  add(DISK_ROUTES.list, async ({ caller, query }) =>
    paged(await disksOf(caller.table, caller.actor.account_id), query, diskView),
  );

  add(DISK_ROUTES.get, async ({ caller, param }) => diskView(await ownDisk(caller, param('ref'))));

  add(DISK_ROUTES.rotate, async ({ caller, param, body }) =>
    diskView(await rotateDisk(caller, await ownDisk(caller, param('ref')), body.credentials)),
  );

  add(DISK_ROUTES.delete, async ({ caller, param }) => {
    await deleteDisk(caller, await ownDisk(caller, param('ref')));
    return { deleted: true as const };
  });

  add(DISK_ROUTES.trust, ({ caller }) => diskTrust(caller));

  add(DISK_ROUTES.attachments, async ({ caller, param, query }) =>
    paged(await attachmentsOf(caller, await ownSandbox(caller, param('id'))), query, (view) => view),
  );

  add(DISK_ROUTES.attach, async ({ caller, param, body }) => {
    const sandbox = await ownSandbox(caller, param('id'));
    return { ...(await attach(caller, sandbox, body)), ok: true as const, id: sandbox.id };
  });

  add(DISK_ROUTES.detach, async ({ caller, param, query }) =>
    detach(caller, await ownSandbox(caller, param('id')), { ...query, ref: param('ref') }),
  );

  add(DISK_ROUTES.copy, async ({ caller, param, query, body: { direction, path, disk_id, sub_path } }) => {
    const { id } = await ownSandbox(caller, param('id'));
    const order = { direction, path, ...folderOf(await ownDisk(caller, disk_id), sub_path) };
    const frames = await new Guest(caller, id).copy(order);
    const lost = { type: 'error', error: HOST_LOST, process_id: null };
    return query.stream ? streamFrames(copyFrames(frames), lost) : copyResult(frames);
  });
}
