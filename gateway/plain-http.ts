// Plain HTTP that is allowed by name, or goes to a proxy. Every request on a connection is checked, not only the first.
import { Agent, createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { answerAndClose, asksFor, type HeaderList, headersOf, onUpgrade } from '../shared/http/upgrade.ts';
import { hostName } from '../shared/network/egress-rules.ts';
import { type Relay, relayRequest, relayUpgrade, without } from '../shared/network/http-relay.ts';
import { abort, type Meter, whenClosed } from '../shared/network/splice.ts';
import { KIB, MINUTE_MS } from '../shared/units.ts';
import type { Flow } from './flows.ts';
import type { Destination, Uplink } from './uplink.ts';

/** apt sends ten requests ahead. */
const PIPELINED_MAX = 64;
const HEADERS_MAX_BYTES = 64 * KIB;
/** Of all the requests that wait on one connection. */
const WAITING_MAX_BYTES = 2 * HEADERS_MAX_BYTES;
const IDLE_MS = 2 * MINUTE_MS;
const STRING_OVERHEAD_BYTES = 32;
const REFUSAL = "This sandbox's egress rules do not allow the request.\n";

export interface HttpExit {
  uplink: Uplink;
  flow: Flow;
  meter: Meter;
  /** Where requests for this name may go, if anywhere. */
  admit(name: string | undefined): Promise<Destination | undefined>;
  refuse(name: string | undefined): void;
}

/** One connection from a guest. It has one `Host` for life, and one connection onward at a time. */
class Conversation {
  readonly #exit: HttpExit;
  readonly #agent = new Agent({ keepAlive: true, maxSockets: 1 });
  #first: { host: string; admitted: Promise<Destination | undefined> } | undefined;
  /** Settles when the requests so far have been answered. */
  turn: Promise<unknown> = Promise.resolve();
  waiting = 0;
  waitingBytes = 0;

  constructor(exit: HttpExit) {
    this.#exit = exit;
    exit.flow.onEnd(() => this.#agent.destroy());
  }

  async relayFor(request: IncomingMessage): Promise<Relay | undefined> {
    const { uplink, flow, meter } = this.#exit;
    const { url = '', headers } = request;
    const host = headers.host ?? '';
    const name = hostName(host.replace(/:\d+$/, ''));
    this.#first ??= { host, admitted: this.#exit.admit(name) };
    const to = await this.#first.admitted;
    if (!to) return undefined;
    // A server heeds an absolute target rather than `Host`.
    if (host !== this.#first.host || !url.startsWith('/')) return void this.#exit.refuse(name);

    const proxied = uplink.wayTo(to.address) === 'proxy';
    const authority = to.name ?? to.address;
    const own: HeaderList = proxied
      ? [['Host', authority], ...Object.entries(uplink.proxyHeaders)]
      : [['Host', host || to.address]];
    const theirs = without(headersOf(request), ['host', 'proxy-authorization']);
    // Proxies pass an upgrade only inside a tunnel.
    const asksProxy = proxied && !asksFor(request, 'websocket');
    const connect = (): Promise<Socket> =>
      asksProxy ? uplink.connectToProxy(to, flow.signal) : uplink.connect(to, flow.signal);
    this.#agent.createConnection = (_options, done) => {
      connect().then(
        (socket) => done?.(null, flow.hold(socket)),
        (error: Error) => done?.(error, undefined as unknown as Duplex),
      );
      return undefined;
    };
    const target = { agent: this.#agent, path: asksProxy ? `http://${authority}${url}` : url };
    return { target, headers: [...(asksProxy ? own : own.slice(0, 1)), ...theirs], meter };
  }
}

const conversations = new WeakMap<Socket, Conversation>();

async function answer(conversation: Conversation, request: IncomingMessage, response: ServerResponse): Promise<void> {
  const relay = await conversation.relayFor(request);
  if (!relay) return void response.writeHead(403, { 'Content-Type': 'text/plain', Connection: 'close' }).end(REFUSAL);
  const closed = new Promise((resolve) => response.once('close', resolve));
  await relayRequest(request, response, relay);
  await closed;
}

const server = createServer({ maxHeaderSize: HEADERS_MAX_BYTES, keepAliveTimeout: IDLE_MS }, (request, response) => {
  const { socket } = request;
  const conversation = conversations.get(socket) as Conversation;
  const bytes = request.rawHeaders.reduce(
    (sum, text) => sum + text.length + STRING_OVERHEAD_BYTES,
    request.url?.length ?? 0,
  );
  conversation.waitingBytes += bytes;
  if (++conversation.waiting > PIPELINED_MAX || conversation.waitingBytes > WAITING_MAX_BYTES) return abort(socket);
  socket.setTimeout(0);
  conversation.turn = conversation.turn
    .then(() => (socket.destroyed ? undefined : answer(conversation, request, response)))
    // The guest sees what it would have seen without a relay: a connection that broke.
    .catch(() => abort(socket))
    .finally(() => {
      conversation.waiting--;
      conversation.waitingBytes -= bytes;
    });
});

// After a switch to h2c a client could name another host, so WebSocket is the only upgrade.
onUpgrade(server, (asking) =>
  asksFor(asking, 'websocket')
    ? async (request, socket) => {
        const conversation = conversations.get(socket) as Conversation;
        await conversation.turn;
        const relay = await conversation.relayFor(request);
        if (!relay) return answerAndClose(socket, new Response(REFUSAL, { status: 403 }));
        await relayUpgrade(request, socket, relay).catch(() => abort(socket));
      }
    : undefined,
);

export function relayPlainHttp(guest: Socket, exit: HttpExit): void {
  conversations.set(guest, new Conversation(exit));
  whenClosed(guest, () => exit.flow.cut());
  server.emit('connection', guest.setTimeout(IDLE_MS));
}
