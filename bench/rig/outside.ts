// What guests have for an internet: one web server, in a network namespace with nothing but loopback.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createReadStream } from 'node:fs';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import { basename, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { listenTcp } from '../../gateway/sockets.ts';
import { NetworkNamespace } from '../../shared/system/network-namespace.ts';
import type { Undo } from '../../shared/undo.ts';
import { stopChild } from '../../test/support/tools.ts';

/** In a range that is kept for documentation, which the address policy takes for public. */
const ADDRESS = '203.0.113.10';
/** A `GET` gives the file of that name in the server's folder. A `PUT` is dropped, and answered with its size. */
export const OUTSIDE_URL = `http://${ADDRESS}`;

/** Gives the settings by which a host sends its guests' traffic there. */
export async function startOutside(dir: string, undo: Undo): Promise<NodeJS.ProcessEnv> {
  const setUp = `ip link set lo up; ip route add local 203.0.113.0/24 dev lo; echo; exec cat`;
  const holder = spawn('unshare', ['--net', 'sh', '-ec', setUp], {
    stdio: ['pipe', 'pipe', 'inherit'],
    detached: true,
  });
  undo.add(() => stopChild(holder));
  const [said] = await Promise.race([once(holder.stdout, 'data'), once(holder, 'exit')]);
  if (!Buffer.isBuffer(said)) throw new Error('Could not make a network namespace.');

  const answer = async (request: IncomingMessage, response: ServerResponse): Promise<void> => {
    if (request.method === 'GET') return pipeline(createReadStream(join(dir, basename(String(request.url)))), response);
    let bytes = 0;
    for await (const chunk of request) bytes += chunk.length;
    response.end(`${bytes}`);
  };
  // The guest's client reports the broken connection.
  const http = createServer((request, response) => answer(request, response).catch(() => response.destroy()));
  const path = `/proc/${holder.pid}/ns/net`;
  const namespace = NetworkNamespace.at(path);
  const server = listenTcp(namespace, { address: ADDRESS, port: 80 }, (socket) => http.emit('connection', socket));
  namespace.close();
  undo.add(() => server.close());
  return { TORPOR_EGRESS_NAMESPACE: path, TORPOR_EGRESS_RESOLVER: ADDRESS };
}
