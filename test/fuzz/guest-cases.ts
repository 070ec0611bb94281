import { Duplex } from 'node:stream';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { AgentConnection, ConnectionPool } from '../../host-agent/guest/connection.ts';
import { headerMaxBytes, RESULTS } from '../../host-agent/guest/replies.ts';
import { BLOCK_BYTES, frameHead, LISTING_MAX_ENTRIES, REFUSAL_CODES } from '../../shared/protocols/guest/protocol.ts';
import { KIB, MIB } from '../../shared/units.ts';
import { fuzz, mutated, piecesOf, within } from './support.ts';

/** One call to a guest that answers with these bytes and hangs up. */
function callGuest(call, bytes, size) {
  const socket = new Duplex({
    read() {},
    write(_request, _encoding, done) {
      done();
      setImmediate(() => [...piecesOf(bytes, size), null].map((piece) => socket.push(piece)));
    },
  });
  Object.assign(socket, { setNoDelay: () => socket, unref: () => socket });
  const link = new AgentConnection(new ConnectionPool(async () => socket));
  return link.call(call, {}).finally(() => link.close());
}

const TIME = '2026-01-01T00:00:00Z';
const PROCESS_ID = `proc_${'a'.repeat(22)}`;
const DETAILS = {
  ...{ process_id: PROCESS_ID, kind: 'process', cmd: 'a', args: ['b'], cwd: '/', pid: 2, state: 'running' },
  ...{ leader_exited: false, tree_exited: false, created_at: TIME, finished_at: null, exit_code: null },
  output: { oldest_seq: 0, newest_seq: 1, bytes: 1 },
};
const ENTRY = { name: 'a', type: 'file', size: 1, mode: '0644', uid: 0, gid: 0, modified_at: TIME };
const GOOD_RESULTS = [
  DETAILS,
  ENTRY,
  { processes: [DETAILS] },
  { entries: [ENTRY], total: 1 },
  { chunks: [['stdout', 3]], exit: { exitCode: 0, timedOut: false } },
  { notices: [{ type: 'exit', id: PROCESS_ID, cmd: 'a', exitCode: 1 }] },
  { notices: [{ type: 'self', action: 'pause', reason: 'a' }] },
  { any: true, seq: 1, mode: 0o644, size: 3, last: true },
];
const REFUSAL = { error: { code: 'not_found', message: 'No.', details: {} } };
const replyOf = (header) => Buffer.concat([frameHead({ version: 1, ...header }, 3), Buffer.from('abc')]);

/** `value` with one of its members, at any depth, replaced. */
function withMember(value, [step, ...path], replacement) {
  const keys = step === undefined || typeof value !== 'object' || value === null ? [] : Object.keys(value);
  if (keys.length === 0) return replacement;
  const key = keys[step % keys.length];
  return Object.assign(structuredClone(value), { [key]: withMember(value[key], path, replacement) });
}

function repliesTo(call) {
  const fitting = GOOD_RESULTS.filter((result) => RESULTS[call].safeParse(result).success);
  const headers = [...fitting.slice(0, 2).map((result) => ({ result })), REFUSAL];
  const hostile = fc.oneof(fc.jsonValue(), fc.constantFrom(Array(20_000).fill(0), 'x'.repeat(100 * KIB), -1, 2 ** 53));
  const path = fc.array(fc.nat(), { minLength: 1, maxLength: 4 });
  const reshaped = fc.tuple(fc.constantFrom(...headers), path, hostile).map((how) => replyOf(withMember(...how)));
  return fc.tuple(fc.constant(call), fc.oneof(mutated(headers.map(replyOf)), reshaped), fc.integer({ min: 1, max: 9 }));
}

export function guestCases() {
  test("the guest agent's reply to each call", async () => {
    const inputs = fc.oneof(...Object.keys(RESULTS).map(repliesTo));
    await fuzz(inputs, 2000, ['answered', 'not_found', 'guest_unreachable'], async ([call, bytes, pieces]) => {
      const size = Math.ceil(bytes.length / pieces) || 1;
      const outcome = await within(headerMaxBytes(call) + BLOCK_BYTES + 8 * MIB, () => callGuest(call, bytes, size));
      if (!(outcome instanceof Error)) return 'answered';
      expect([...REFUSAL_CODES, 'guest_unreachable']).toContain(outcome.code);
      return outcome.code;
    });
  });

  test('the longest listing is taken, whatever its names', async () => {
    const entries = Array(LISTING_MAX_ENTRIES).fill({ ...ENTRY, name: '"\\[{:'.repeat(40), link_target: '\\' });
    const { result } = await callGuest('listDirectory', replyOf({ result: { entries, total: 1 } }), MIB);
    expect(result.entries).toEqual(entries);
  });

  const filled = (unit, bytes) => unit.repeat(bytes / unit.length);
  test.each([
    ['bad arguments', 'listProcesses', JSON.stringify({ processes: Array(128).fill({ args: Array(4096).fill(0) }) })],
    ['bad entries', 'listDirectory', `{"entries":[${filled('{},', 29_997)}{}],"total":1}`],
    ['empty objects', 'listDirectory', `[${filled('{},', 7 * MIB)}{}]`],
    ['open brackets', 'takeNotices', filled('[', 3 * MIB) + filled(']', 3 * MIB)],
  ])('a reply full of %s costs a small multiple of the largest that is allowed', async (_what, call, result) => {
    const header = Buffer.from(`{"version":1,"result":${result}}`);
    const frame = Buffer.concat([Buffer.alloc(8), header]);
    frame.writeUInt32BE(header.length);
    const outcome = await within(8 * headerMaxBytes(call), () => callGuest(call, frame, MIB));
    expect(outcome.code).toBe('guest_unreachable');
  });
}
