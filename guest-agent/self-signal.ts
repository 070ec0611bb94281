// The two ways in which a process asks, without a key, for its own sandbox to be paused or destroyed.
import { chmodSync, constants, openSync, rmSync } from 'node:fs';
import { createServer } from 'node:http';
import { log } from '../shared/log.ts';
import { SELF_FIFO, SELF_PORT } from '../shared/protocols/guest/layout.ts';
import { SELF_REASON_MAX_CHARS } from '../shared/protocols/guest/protocol.ts';
import { notify } from './notices.ts';
import { checked, libc, readSome, scratch } from './syscalls.ts';
import { READABLE, Watch } from './watch.ts';

const CONNECTIONS_MAX = 16;
const FIFO_WORDS = new Map([
  ['park', 'pause'],
  ['retire', 'delete'],
] as const);

function serveHttp(): void {
  const server = createServer((request, response) => {
    const url = URL.canParse(request.url ?? '', 'http://self') ? new URL(request.url ?? '', 'http://self') : undefined;
    const action = (['pause', 'delete'] as const).find((name) => url?.pathname === `/self/${name}`);
    // A web page in a browser inside the guest sends an Origin header, and must not be able to pause or delete the
    // sandbox.
    const accepted = action && request.method === 'POST' && !request.headers.origin;
    const refusal = { status: 'fail', data: 'Use POST /self/pause or POST /self/delete.' };
    response.writeHead(accepted ? 202 : 404, { 'Content-Type': 'application/json', Connection: 'close' });
    response.end(JSON.stringify(accepted ? { status: 'accepted', action } : refusal));
    const reason = url?.searchParams.get('reason')?.slice(0, SELF_REASON_MAX_CHARS);
    if (accepted) notify({ type: 'self', action, reason });
  });
  server.maxConnections = CONNECTIONS_MAX;
  server.on('error', (error) => log.warn('the self-signal port is not served', { error }));
  // Node checks for stalled requests on a timer, which would keep dirtying an idle guest's memory.
  Object.assign(server, { connectionsCheckingInterval: 2 ** 31 - 1 });
  server.listen(SELF_PORT, '127.0.0.1');
}

function serveFifo(): void {
  rmSync(SELF_FIFO, { force: true });
  checked('mkfifo', libc.func('int mkfifo(const char *path, int mode)')(SELF_FIFO, 0o600));
  chmodSync(SELF_FIFO, 0o622);
  // Open for writing too, so that it does not read as ended between writers.
  const fd = openSync(SELF_FIFO, constants.O_RDWR | constants.O_NONBLOCK);
  new Watch(fd, () => {
    const words = scratch.toString('latin1', 0, Math.max(readSome(fd, scratch), 0)).split(/\s+/);
    for (const [word, action] of FIFO_WORDS) if (words.includes(word)) notify({ type: 'self', action });
  }).want(READABLE);
}

export function serveSelfSignals(): void {
  serveHttp();
  serveFifo();
}
