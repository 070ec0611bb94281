// A proxy that makes a local server as far away as a service of AWS. Its argument is a `Route`, as JSON. It answers any
// message from its parent with the traffic so far.
import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { sleep } from '../../shared/async.ts';
import { runProgram } from '../../shared/child.ts';
import { KIB, SECOND_MS } from '../../shared/units.ts';
import { CONNECTION_BYTES_PER_SECOND, type Route, type Traffic } from './shape.ts';

const CHUNK_BYTES = 256 * KIB;
/** Timers are late, so a connection may make up for this much lost time. */
const CATCH_UP_MS = 3;

const route: Route = JSON.parse(String(process.argv[2]));
const traffic: Traffic = { requests: 0, bytes: 0 };

/** Gives a function that waits for as long as so many bytes take to cross one direction of a connection. */
function pacer(): (bytes: number) => Promise<void> {
  let freeAt = 0;
  return async (bytes) => {
    const now = performance.now();
    freeAt = Math.max(freeAt, now - CATCH_UP_MS) + (bytes / CONNECTION_BYTES_PER_SECOND) * SECOND_MS;
    if (freeAt > now) await sleep(freeAt - now);
  };
}

function relay(client: Socket): void {
  const [paceUp, paceDown] = [pacer(), pacer()];
  const buffer = Buffer.allocUnsafeSlow(CHUNK_BYTES);
  /** Clients do not pipeline, so the server's first bytes after the client's begin an answer. */
  let wasAsked = false;
  const passDown = async (bytes: number): Promise<void> => {
    if (wasAsked) {
      wasAsked = false;
      await sleep(route.firstByteMs);
    }
    await paceDown(bytes);
    traffic.bytes += bytes;
    client.write(buffer.subarray(0, bytes), () => server.resume());
  };
  const callback = (bytes: number): false => {
    void passDown(bytes);
    return false;
  };
  const server = connect({ ...route.server, noDelay: true, onread: { buffer, callback } });
  client.on('data', async (chunk) => {
    if (!wasAsked) traffic.requests++;
    wasAsked = true;
    client.pause();
    await paceUp(chunk.length);
    server.write(chunk, () => client.resume());
  });
  // An error is followed by a close, which the other side is told of.
  client.on('error', () => {}).on('close', () => server.destroy());
  server.on('error', () => {}).on('close', () => client.end());
}

runProgram(async () => {
  const proxy = createServer({ noDelay: true }, relay).listen(route.listen);
  await once(proxy, 'listening');
  process.on('message', () => process.send?.(traffic));
  return { address: proxy.address() };
});
