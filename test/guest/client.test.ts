// The client against a stand-in for a guest that has taken over its agent.
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import fc from 'fast-check';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { createGuest } from '../../host-agent/guest/client.ts';
import { ERROR_STATUS, TorporError } from '../../shared/errors.ts';
import { newProcessId } from '../../shared/process-ids.ts';
import { frameHead, REFUSAL_CODES } from '../../shared/protocols/guest/protocol.ts';
import { MIB } from '../../shared/units.ts';
import { pieces } from './guest-vm.ts';

const id = newProcessId('process');
const frame = (header, body = '') =>
  Buffer.concat([frameHead({ version: 1, ...header }, body.length), Buffer.from(body)]);
const entry = { name: 'a', type: 'file', size: 1, mode: '0644', uid: 0, gid: 0, modified_at: '2026-01-01T00:00:00Z' };

let onRequest = (_socket) => {};
const server = createServer((socket) => socket.on('error', () => {}).on('data', () => onRequest(socket)));
beforeAll(() => once(server.listen(0, '127.0.0.1'), 'listening'));
afterAll(() => void server.close());

/** What `call` gives or throws when the stand-in reacts like this. A list of answers ends with a hang-up. */
async function outcome(call, reaction) {
  onRequest = Array.isArray(reaction)
    ? (socket) => socket[reaction.length > 1 ? 'write' : 'end'](reaction.shift())
    : reaction;
  const guest = createGuest(async () => {
    const socket = connect(server.address().port, '127.0.0.1');
    await once(socket, 'connect');
    return socket;
  });
  const result = await call(guest).catch((error) => error);
  guest.interrupt(new Error('done'));
  return result;
}

const calls = {
  read: (guest) => guest.read(id, 4, 0),
  list: (guest) => guest.listDirectory('/d', 0, 1),
  get: async (guest) => Buffer.concat(await (await guest.readFile('/f')).body.toArray()),
  put: (guest) => guest.writeFile('/f', pieces(['x'])),
  details: (guest) => guest.getProcess(id),
  processes: (guest) => guest.listProcesses(),
};
const GOOD = {
  read: frame(
    {
      result: {
        chunks: [
          ['stdout', 2],
          ['stderr', 1],
        ],
        exit: { exitCode: 0, timedOut: false },
      },
    },
    'abc',
  ),
  list: frame({ result: { entries: [entry], total: 1 } }),
  get: frame({ result: { mode: 0o644, size: 3, last: true } }, 'abc'),
};

test('good answers are understood, even a byte at a time', async () => {
  const dribble = async (socket) => {
    socket.setNoDelay(true);
    for (const byte of GOOD.read)
      await new Promise((resolve) => socket.write(Buffer.of(byte), () => setImmediate(resolve)));
  };
  expect((await outcome(calls.read, dribble)).chunks).toEqual([
    { seq: 5, stream: 'stdout', data: Buffer.from('ab') },
    { seq: 6, stream: 'stderr', data: Buffer.from('c') },
  ]);
  expect((await outcome(calls.list, [GOOD.list])).entries).toEqual([{ ...entry, path: '/d/a' }]);
  expect(await outcome(calls.get, [GOOD.get])).toEqual(Buffer.from('abc'));
});

test('garbage gives a result or a known error, and never a hang or a crash', async () => {
  const bytes = fc.uint8Array({ maxLength: 64 }).map((array) => Buffer.from(array));
  const damaged = fc.tuple(fc.constantFrom(...Object.values(GOOD)), fc.nat(), fc.nat(255)).map(([good, at, byte]) => {
    const copy = Buffer.from(good);
    copy[at % copy.length] = byte;
    return copy;
  });
  const error = fc.record({
    code: fc.constantFrom(...Object.keys(ERROR_STATUS)),
    message: fc.string(),
    details: fc.constantFrom({}, null, { x: 1 }),
  });
  const header = fc.record({ result: fc.jsonValue(), error }, { requiredKeys: [] }).map((value) => frame(value));
  const property = fc.asyncProperty(
    fc.constantFrom(...Object.keys(calls)),
    fc.oneof(bytes, damaged, header),
    async (name, answer) => {
      const result = await outcome(calls[name], [answer]);
      if (!(result instanceof Error)) return;
      expect(result).toBeInstanceOf(TorporError);
      expect([...REFUSAL_CODES, 'guest_unreachable']).toContain(result.code);
      expect(result.details).toEqual({});
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 1000 });
});

test.each([
  ['a name that climbs', 'list', [frame({ result: { entries: [{ ...entry, name: '..' }], total: 1 } })]],
  ['a name with a slash', 'list', [frame({ result: { entries: [{ ...entry, name: 'a/b' }], total: 1 } })]],
  ['more entries than asked for', 'list', [frame({ result: { entries: [entry, entry], total: 2 } })]],
  ['chunks that do not match the body', 'read', [frame({ result: { chunks: [['stdout', 9]] } }, 'abc')]],
  [
    'a file that ends short',
    'get',
    [frame({ result: { mode: 0, size: 9, last: false } }, 'abc'), frame({ result: { last: true } })],
  ],
  ['a file that runs long', 'get', [frame({ result: { mode: 0, size: 2, last: true } }, 'abc')]],
  ['endless empty blocks', 'get', (socket) => socket.write(frame({ result: { mode: 0, last: false } }))],
  ['a huge body', 'read', (socket) => socket.write(frameHead({}, 2 * MIB))],
  ['a huge header', 'read', (socket) => socket.write(Buffer.alloc(8, 0x7f))],
  ['two answers', 'read', [Buffer.concat([GOOD.read, GOOD.read])]],
  ['a code of the platform', 'read', [frame({ error: { code: 'out_of_credit', message: 'Pay.', details: {} } })]],
])('%s is refused', async (_title, name, reaction) => {
  expect(await outcome(calls[name], reaction)).toMatchObject({ code: 'guest_unreachable' });
});

test('a newer protocol is named', async () => {
  expect((await outcome(calls.put, [frame({ version: 2, result: {} })])).message).toContain('protocol 2');
});

test('a silent guest runs into each limit', async () => {
  const silence = () => {};
  expect(await outcome((guest) => guest.sync(50), silence)).toBe(false);
  expect(await outcome((guest) => guest.waitUntilUp(50), silence)).toMatchObject({ code: 'guest_unreachable' });
});

test('interrupt fails every kind of call with its reason', async () => {
  const reason = new Error('paused');
  const stalled = { [Symbol.asyncIterator]: () => ({ next: () => new Promise(() => {}) }) };
  const interruptAll = async (guest) => {
    const { body } = await guest.readFile('/f');
    onRequest = () => {};
    const pending = [
      body.toArray(),
      calls.read(guest),
      guest.writeFile('/f', stalled),
      guest.sync(60_000),
      guest.waitUntilUp(60_000),
    ];
    guest.interrupt(reason);
    return Promise.all(pending.map((call) => call.catch((error) => error)));
  };
  const firstBlock = (socket) => socket.write(frame({ result: { mode: 0, last: false } }, 'abc'));
  expect(await outcome(interruptAll, firstBlock)).toEqual(Array(5).fill(reason));
});
