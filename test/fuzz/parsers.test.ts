// Whatever a guest or the bucket sends, a parser gives a sound result or its own error, and allocates a bounded amount.
import { Duplex, Readable } from 'node:stream';
import { connect } from 'node:tls';
import { decode, encode } from 'dns-packet';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parseClientHello } from '../../gateway/client-hello.ts';
import { replyTo } from '../../gateway/dns-server.ts';
import { framed, framesOf } from '../../gateway/framing.ts';
import { compressFrame, openFrame } from '../../shared/snapshots/frames.ts';
import { Manifest } from '../../shared/snapshots/manifest.ts';
import { encodeManifest } from '../../shared/snapshots/manifest-encoder.ts';
import { digestOf } from '../../shared/snapshots/manifest-layout.ts';
import { MIB, PAGE_BYTES } from '../../shared/units.ts';
import { guestCases } from './guest-cases.ts';
import { fuzz, mutated, piecesOf, within } from './support.ts';

const HOST_NAME = /^[a-z0-9_.-]{1,253}$/;

test('the harness catches a parser that believes a length', async () => {
  const believing = (bytes) => bytes.length >= 4 && Buffer.allocUnsafe(Math.min(bytes.readUInt32BE(0), 2 ** 24));
  const run = fuzz(mutated([Buffer.alloc(16)]), 500, [], (bytes) => within(MIB, () => believing(bytes)));
  expect(String((await run.catch((error) => error)).cause)).toContain('It allocated');
});

guestCases();

test('a TLS hello', async () => {
  const hello = await new Promise((write) =>
    connect({ socket: new Duplex({ read() {}, write }), servername: 'a.example' }),
  );
  // Its random parts would make each run another.
  hello
    .fill(7, 11, 43)
    .fill(7, 44, 44 + hello[43])
    .fill(7, hello.length - 32);
  const inRecords = Buffer.from([...hello.subarray(5)].flatMap((byte) => [22, 3, 1, 0, 1, byte]));
  await fuzz(mutated([hello, hello, inRecords]), 2000, ['incomplete', 'named', 'unnamed'], async (bytes) => {
    const greeting = await within(2 * MIB, () => parseClientHello(bytes));
    if (greeting === 'incomplete') return greeting;
    expect(greeting).toEqual({ name: greeting.name && expect.stringMatching(HOST_NAME) });
    return greeting.name ? 'named' : 'unnamed';
  });
});

const questions = [{ name: 'www.mirror.example', type: 'A' }];
const RECORDS = [
  { name: '.', type: 'OPT', options: [{ code: 'CLIENT_SUBNET', ip: '192.0.2.0', sourcePrefixLength: 24 }] },
  { name: '.', type: 'OPT', options: [{ code: 'KEY_TAG', tags: [1, 2] }] },
  { name: 'a.example', type: 'TXT', data: ['one', 'two'] },
  { name: 'a.example', type: 'NSEC', data: { nextDomain: 'b.example', rrtypes: ['A', 'MX', 'DLV'] } },
  { name: 'a.example', type: 'SOA', data: { mname: 'a.example', rname: 'b.example' } },
];
const QUERIES = [[], ...RECORDS.map((record) => [record])].map((additionals) =>
  encode({ type: 'query', id: 9, questions, additionals }),
);

test('a DNS query', async () => {
  await fuzz(mutated(QUERIES), 4000, ['ignored', 'NOERROR', 'FORMERR', 'NXDOMAIN'], async (bytes) => {
    const asked = [];
    const resolve = async ({ name }) => {
      asked.push(name);
      return { rcode: 0, answers: [{ name, type: 'A', ttl: 1, data: '192.0.2.1' }] };
    };
    const reply = await within(MIB / 4, () => replyTo(bytes, resolve, 512));
    for (const name of asked) expect(name).toMatch(HOST_NAME);
    if (reply === undefined) return 'ignored';
    expect(reply).toBeInstanceOf(Buffer);
    expect(reply.length).toBeLessThanOrEqual(512);
    return decode(Buffer.concat([reply.subarray(0, 4), Buffer.alloc(8)])).rcode;
  });
});

test('DNS over TCP, in any pieces', async () => {
  const inputs = fc.tuple(mutated([Buffer.concat(QUERIES.map(framed))]), fc.integer({ min: 1, max: 200 }));
  await fuzz(inputs, 300, ['whole', 'cut'], async ([bytes, size]) => {
    const frames = await within(8 * MIB, () => Readable.from(framesOf(Readable.from(piecesOf(bytes, size)))).toArray());
    const again = Buffer.concat(frames.map(framed));
    expect(bytes.subarray(0, again.length).equals(again)).toBe(true);
    return again.length === bytes.length ? 'whole' : 'cut';
  });
});

test('a manifest whose checksum is right', async () => {
  const checksum = Buffer.alloc(16);
  const frame = (n) => ({ pack: `a/b-${n % 2}`, offset: n * 9, storedBytes: 9, rawPage: n * 4, pages: 4, checksum });
  const extents = [0, 1, 2].map((n) => ({ page: n * 8, pages: 3, frame: frame(n), framePage: 1 }));
  const image = { bytes: MIB, extents, workingSet: [{ page: 1, pages: 2, age: 0 }] };
  const assets = { kernel: 'asset-1/a', initrd: 'asset-2/a', tools: 'asset-3/a' };
  const body = encodeManifest('a/b', { assets, images: { disk: image, memory: image } }).bytes.subarray(0, -32);
  await fuzz(mutated([body]), 4000, ['accepted', 'snapshot_damaged', 'incompatible_snapshot'], async (bytes) => {
    const outcome = await within(MIB, () => {
      const manifest = new Manifest('a/b', Buffer.concat([bytes, digestOf(bytes)]));
      return [
        manifest.citedBytes(),
        Object.values(manifest.images).map((each) => [...each.extents(), each.workingSet]),
      ];
    });
    if (!(outcome instanceof Error)) return 'accepted';
    expect(['snapshot_damaged', 'incompatible_snapshot']).toContain(outcome.code);
    return outcome.code;
  });
});

test("a pack's frame", async () => {
  const raw = Buffer.alloc(2 * PAGE_BYTES).fill('some words, and some more words', 0, 100);
  const { stored, pages, checksum } = await compressFrame(raw);
  await fuzz(mutated([stored]), 1000, ['snapshot_damaged'], async (bytes) => {
    const frame = { pack: 'a/b-0', offset: 0, storedBytes: bytes.length, rawPage: 0, pages, checksum };
    const outcome = await within(9 * MIB, () => openFrame(frame, bytes));
    expect(outcome instanceof Error ? outcome.code === 'snapshot_damaged' : outcome.equals(raw)).toBe(true);
    return outcome.code;
  });
});
