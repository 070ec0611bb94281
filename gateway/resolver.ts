import { createHash, randomInt } from 'node:crypto';
import { type Answer, decode, encode, type Question, RECURSION_DESIRED } from 'dns-packet';
import { isInternalName } from '../shared/network/dial.ts';
import { addressNumber, addressText, type Block, type Endpoint } from '../shared/network/ipv4.ts';
import { scaled } from '../shared/timeouts.ts';
import { SECOND_MS } from '../shared/units.ts';
import { framed, framesOf } from './framing.ts';
import { connectTcp, openUdp, type Place } from './sockets.ts';

export const RCODE = { ok: 0, malformed: 1, failed: 2, noSuchName: 3, refused: 5 } as const;

export interface Resolution {
  rcode: number;
  answers: Answer[];
}

/** It never rejects: a failure is an `rcode`. */
export type Resolver = (question: Question) => Promise<Resolution>;

/** Below the five seconds after which a guest's resolver asks again, so that a second server gets its turn. */
const ANSWER_TIMEOUT_MS = scaled(2 * SECOND_MS);
const ROUNDS = 2;
const RCODE_MASK = 0x0f;

/** Names that only the proxy can resolve get addresses from here, a range that is reserved for test networks. */
export const PLACEHOLDER_BLOCK: Block = { first: addressNumber('198.18.0.0'), prefixLength: 15 };
const PLACEHOLDER_TTL_SECONDS = 60;

function askByUdp(place: Place, server: Endpoint, query: Buffer, signal: AbortSignal): Promise<Buffer> {
  const socket = openUdp(place);
  return new Promise<Buffer>((resolve, reject) => {
    signal.addEventListener('abort', reject);
    socket
      .on('error', reject)
      .on('message', (reply) => reply.subarray(0, 2).equals(query.subarray(0, 2)) && resolve(reply));
    socket.once('connect', () => socket.send(query)).connect(server.port, server.address);
  }).finally(() => socket.close());
}

async function askByTcp(place: Place, server: Endpoint, query: Buffer, signal: AbortSignal): Promise<Buffer> {
  const socket = await connectTcp(place, server, signal);
  signal.addEventListener('abort', () => socket.destroy());
  try {
    socket.write(framed(query));
    for await (const reply of framesOf(socket)) return reply;
    throw new Error('The resolver closed the connection.');
  } finally {
    socket.destroy();
  }
}

async function ask(place: Place, server: Endpoint, { name, type }: Question): Promise<Resolution> {
  // Only the name and the type are passed on, so a query carries nothing else of a guest's choosing.
  const query = encode({
    type: 'query',
    id: randomInt(0x10000),
    flags: RECURSION_DESIRED,
    questions: [{ name, type }],
  });
  let reply = decode(await askByUdp(place, server, query, AbortSignal.timeout(ANSWER_TIMEOUT_MS)));
  if (reply.flag_tc) reply = decode(await askByTcp(place, server, query, AbortSignal.timeout(ANSWER_TIMEOUT_MS)));
  if (reply.questions?.[0]?.name.toLowerCase() !== name) throw new Error('The resolver answered another question.');
  return { rcode: (reply.flags ?? 0) & RCODE_MASK, answers: reply.answers ?? [] };
}

export function forwardingResolver(place: Place, servers: Endpoint[]): Resolver {
  return async (question) => {
    for (let round = 0; round < ROUNDS; round++) {
      for (const server of servers) {
        const resolution = await ask(place, server, question).catch(() => undefined);
        if (resolution?.rcode === RCODE.ok || resolution?.rcode === RCODE.noSuchName) return resolution;
      }
    }
    return { rcode: RCODE.failed, answers: [] };
  };
}

/** The address depends on the name alone, so one that a guest remembers is good on any host. */
export const placeholderResolver: Resolver = async ({ name, type }) => {
  if (isInternalName(name)) return { rcode: RCODE.noSuchName, answers: [] };
  const offset = createHash('sha256').update(name).digest().readUInt32BE() >>> PLACEHOLDER_BLOCK.prefixLength;
  const data = addressText(PLACEHOLDER_BLOCK.first + offset);
  return { rcode: RCODE.ok, answers: type === 'A' ? [{ name, type, ttl: PLACEHOLDER_TTL_SECONDS, data }] : [] };
};

export const refusingResolver: Resolver = async () => ({ rcode: RCODE.refused, answers: [] });
