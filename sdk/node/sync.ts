import type { Socket } from 'node:net';
import type { SyncOptions, SyncReport } from '../../sync/types.ts';
import type { Link } from '../sandbox/link.ts';
import { openTunnel } from './tunnel.ts';

/** Sync gets single tries, since it reconnects by itself. Its code is large, so a plain copy does not load it. */
export async function sync(link: Link, options: SyncOptions): Promise<SyncReport> {
  const { transport, info } = link;
  const path = `/v1/sandboxes/${info.id}`;
  const sandbox = {
    id: info.id,
    call: <T>(method: string, suffix: string, body?: unknown): Promise<T> =>
      transport.call(method, path + suffix, body),
    send: (method: string, suffix: string, body?: unknown, signal?: AbortSignal): Promise<Response> =>
      transport.send(method, path + suffix, body, { signal }),
    tunnel: async (port: number): Promise<Socket> =>
      openTunnel(await transport.upgrade('POST /v1/sandboxes/{id}/tunnel/{port}', link.about({ params: [port] }))),
  };
  return (await import('./sync-sandbox.ts')).sync(sandbox, options);
}
