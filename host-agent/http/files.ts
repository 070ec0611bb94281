import { bodyFrom } from '../../shared/http/answers.ts';
import { requestBody } from '../../shared/http/input.ts';
import { UPLOAD_MAX_BYTES } from '../../shared/wire/files.ts';
import { GUEST_ROUTES } from '../../shared/wire/guest-routes.ts';
import { type AddRoute, ownerOf } from './admitted.ts';
import { watchTransfer } from './transfer.ts';

export function fileRoutes(add: AddRoute): void {
  add(GUEST_ROUTES.upload, async (call) => {
    const { c, visit } = call;
    const { path, mode } = call.query;
    const user = ownerOf(call, call.query.user);
    const transfer = watchTransfer(call, { direction: 'upload', path });
    async function* body(): AsyncGenerator<Uint8Array> {
      // The API sends no byte before this, so until here it can still take the call to another host.
      c.env.outgoing.writeContinue();
      yield* transfer.count(requestBody(c, UPLOAD_MAX_BYTES));
    }
    const bytes = await visit.finish(() => visit.guest.writeFile(path, body(), { mode, user })).catch(transfer.fail);
    transfer.end();
    return { path, bytes };
  });

  add(GUEST_ROUTES.download, async (call) => {
    const { visit, query, signal } = call;
    const transfer = watchTransfer(call, { direction: 'download', path: query.path });
    const { mode, size, body } = await visit.finish(() => visit.guest.readFile(query.path)).catch(transfer.fail);
    body.on('error', transfer.end);
    if (signal.aborted) body.destroy();
    signal.addEventListener('abort', () => body.destroy());
    async function* bytes(): AsyncGenerator<Buffer> {
      yield* transfer.count(body);
      transfer.end();
    }
    const headers = {
      'Content-Type': 'application/octet-stream',
      'X-File-Mode': (mode & 0o7777).toString(8).padStart(4, '0'),
      ...(size === undefined ? { 'Transfer-Encoding': 'chunked' } : { 'Content-Length': `${size}` }),
    };
    return new Response(bodyFrom(bytes()), { headers });
  });

  add(GUEST_ROUTES.stat, ({ visit, query }) => visit.finish(() => visit.guest.stat(query.path)));

  add(GUEST_ROUTES.listFiles, async ({ visit, query: { path, offset, limit } }) => {
    const { entries, total } = await visit.finish(() => visit.guest.listDirectory(path, offset, limit));
    return { data: entries, pagination: { total, limit, offset, count: entries.length } };
  });

  add(GUEST_ROUTES.makeFolder, async (call) => {
    const { visit, body, record } = call;
    await visit.finish(() => visit.guest.makeDirectory(body.path, ownerOf(call, body.user)));
    record({ type: 'file', operation: 'mkdir', path: body.path });
    return { ok: true as const };
  });

  add(GUEST_ROUTES.moveFile, async (call) => {
    const { visit, body, record } = call;
    await visit.finish(() => visit.guest.move(body.from, body.to, body.overwrite ?? false, ownerOf(call, body.user)));
    record({ type: 'file', operation: 'move', path: body.from });
    return { ok: true as const };
  });

  add(GUEST_ROUTES.deleteFile, async ({ visit, query, record }) => {
    await visit.finish(() => visit.guest.remove(query.path, query.recursive ?? false));
    record({ type: 'file', operation: 'delete', path: query.path });
    return { ok: true as const };
  });
}
