import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { compressFrame, openFrame } from '../../shared/snapshots/frames.ts';
import { Manifest } from '../../shared/snapshots/manifest.ts';
import { encodeManifest, moveFrames } from '../../shared/snapshots/manifest-encoder.ts';
import { digestOf } from '../../shared/snapshots/manifest-layout.ts';
import { MAX_PACK_BYTES, MAX_PACK_PAGES, PackWriter, spansOf, storedBytesOf } from '../../shared/snapshots/packs.ts';
import { BLOCK_PAGES, PageSet } from '../../shared/snapshots/page-set.ts';
import { MAX_IDLE_WAKES, WorkingSet } from '../../shared/snapshots/working-set.ts';
import { compress, decompress } from '../../shared/snapshots/zstd.ts';
import { GIB, KIB, MIB, PAGE_BYTES } from '../../shared/units.ts';
import { noise } from './support.ts';

const SEED = 20_261_225;
const damaged = expect.objectContaining({ code: 'snapshot_damaged' });
const assets = { kernel: 'asset-1/a', initrd: 'asset-2/a', tools: 'asset-3/a' };

function frameNumber(n) {
  const slot = n % 31;
  const pack = `family/one-${Math.floor(n / 31)}`;
  const checksum = Buffer.alloc(16, n);
  return { pack, offset: slot * 257 * KIB, storedBytes: 257 * KIB, rawPage: slot * 64, pages: 64, checksum };
}

const images = fc
  .array(fc.tuple(fc.nat(100), fc.integer({ min: 1, max: 32 }), fc.nat(99), fc.nat(32)), { maxLength: 30 })
  .map((rows) => {
    let end = 0;
    const extents = rows.map(([gap, pages, frame, framePage]) => {
      end += gap + pages;
      return { page: end - pages, pages, frame: frameNumber(frame), framePage };
    });
    const workingSet = extents.slice(0, 5).map(({ page, pages }, age) => ({ page, pages, age }));
    return { bytes: Math.max(0, end * PAGE_BYTES - 7), extents, workingSet };
  });
const drafts = fc.record({ assets: fc.constant(assets), images: fc.record({ disk: images, memory: images }) });
const [sample] = fc.sample(drafts, { seed: SEED, numRuns: 1 }).map((draft) => encodeManifest('family/one', draft));

function withFreshDigest(body) {
  return Buffer.concat([body, digestOf(body)]);
}

function pagesIn(extents) {
  return [...extents].flatMap(({ page, pages, frame, framePage }) =>
    Array.from({ length: pages }, (_, n) => [page + n, `${frame.pack}@${frame.offset}+${framePage + n}`]),
  );
}

describe('a manifest', () => {
  test('gives back what was encoded, whole or for any range of pages', () => {
    const holds = fc.property(drafts, fc.nat(1000), fc.nat(500), (draft, start, count) => {
      const manifest = new Manifest('family/one', encodeManifest('family/one', draft).bytes);
      expect(manifest.assets).toEqual(assets);
      for (const [name, { bytes, extents, workingSet }] of Object.entries(draft.images)) {
        const image = manifest.images[name];
        expect([image.bytes, [...image.extents()], image.workingSet]).toEqual([bytes, extents, workingSet]);
        const inRange = pagesIn(extents).filter(([page]) => page >= start && page < start + count);
        expect(pagesIn(image.extents(start, start + count))).toEqual(inRange);
      }
    });
    fc.assert(holds, { seed: SEED });
  });

  test('is refused when any byte is changed or it is cut anywhere', () => {
    for (let at = 0; at < sample.bytes.length; at++) {
      const changed = Buffer.from(sample.bytes);
      changed[at] ^= 0x10;
      for (const bytes of [changed, sample.bytes.subarray(0, at)]) {
        expect(() => new Manifest('family/one', bytes)).toThrow(damaged);
      }
    }
  });

  test('with a valid checksum over nonsense is refused, or else stays within its bounds', () => {
    const body = sample.bytes.subarray(0, -32);
    const edit = fc.tuple(fc.integer({ min: 12, max: body.length - 1 }), fc.constantFrom(0, 1, 0x2e, 0x2f, 0x7f, 0xff));
    const outcomes = new Set();
    const holds = fc.property(fc.array(edit, { minLength: 1, maxLength: 4 }), (edits) => {
      const changed = Buffer.from(body);
      for (const [at, value] of edits) changed[at] = value;
      let manifest: Manifest;
      try {
        manifest = new Manifest('family/one', withFreshDigest(changed));
      } catch (error) {
        outcomes.add('refused');
        expect(error).toEqual(damaged);
        return;
      }
      outcomes.add('accepted');
      for (const image of Object.values(manifest.images)) {
        const isSound = ({ page, pages, frame, framePage }) =>
          /^[a-z0-9-]+\/[a-z0-9-]+$/.test(frame.pack) &&
          frame.offset + frame.storedBytes <= MAX_PACK_BYTES &&
          framePage + pages <= frame.pages &&
          (page + pages - 1) * PAGE_BYTES < image.bytes;
        expect([...image.extents()].every(isSound)).toBe(true);
      }
    });
    fc.assert(holds, { seed: SEED, numRuns: 3000 });
    expect(outcomes.size).toBe(2);
  });

  test('of a newer version is refused as such', () => {
    const body = Buffer.from(sample.bytes.subarray(0, -32));
    body.writeUInt32LE(2, 8);
    const newer = expect.objectContaining({
      code: 'incompatible_snapshot',
      message: expect.stringMatching(/version 2/),
    });
    expect(() => new Manifest('family/one', withFreshDigest(body))).toThrow(newer);
  });

  test('takes under 600 KB for 3 GiB of data', () => {
    const extents = Array.from({ length: (3 * GIB) / (256 * KIB) }, (_, n) => {
      return { page: n * 64, pages: 64, frame: frameNumber(n), framePage: 0 };
    });
    const manifest = encodeManifest('family/one', { images: { disk: { bytes: 10 * GIB, extents, workingSet: [] } } });
    expect(manifest.bytes.length).toBeLessThan(600_000);
  });

  test('whose frames were moved cites only their new pack', () => {
    const frames = [...sample.frames()];
    const moved = moveFrames(sample, 'family/two', (frame) => {
      const slot = frames.findIndex(({ pack, offset }) => pack === frame.pack && offset === frame.offset);
      return { ...frame, pack: 'family/two-0', offset: slot * frame.storedBytes, rawPage: slot * 64 };
    });
    const content = (manifest) =>
      [...manifest.images.disk.extents()].map(({ frame, ...rest }) => ({ ...rest, checksum: frame.checksum }));
    expect(moved.citedBytes()).toEqual(new Map([['family/two-0', frames.length * 257 * KIB]]));
    expect(content(moved)).toEqual(content(sample));
  });
});

describe('packs', () => {
  test.each([
    ['incompressible', noise(1, 256 * KIB), 70, 3],
    ['very compressible', Buffer.alloc(256 * KIB, 1), 300, 2],
  ])('of %s frames stay within their limits', async (_kind, raw, count, packCount) => {
    const packs = new Map();
    const writer = new PackWriter('family/one', async (pack, bytes) => void packs.set(pack, Buffer.from(bytes)));
    const loose = await compressFrame(raw);
    const frames = [];
    for (let n = 0; n < count; n++) frames.push(await writer.add(loose));
    await writer.finish();

    expect(packs.size).toBe(packCount);
    expect(Math.max(...[...packs.values()].map((bytes) => bytes.length))).toBeLessThanOrEqual(MAX_PACK_BYTES);
    expect(Math.max(...frames.map((frame) => frame.rawPage + frame.pages))).toBeLessThanOrEqual(MAX_PACK_PAGES);
    for (const frame of frames) {
      expect((await openFrame(frame, storedBytesOf(frame, packs.get(frame.pack)))).equals(raw)).toBe(true);
    }
  });

  test('a frame that is changed, cut, swapped or a bomb is refused', async () => {
    const { stored, pages, checksum } = await compressFrame(noise(1, 8 * KIB));
    const changed = Buffer.from(stored);
    changed[100] ^= 1;
    const other = (await compressFrame(noise(2, 8 * KIB))).stored;
    const bomb = await compress(Buffer.alloc(64 * MIB));
    for (const bytes of [changed, stored.subarray(0, 50), other, bomb, Buffer.from('no')]) {
      const frame = { pack: 'family/one-0', offset: 0, storedBytes: bytes.length, rawPage: 0, pages, checksum };
      await expect(openFrame(frame, bytes)).rejects.toEqual(damaged);
    }
    await expect(decompress(bomb)).rejects.toThrow();
  });

  test('near frames share a request, up to its size', () => {
    const spans = spansOf([3, 0, 1, 2, 1, 9, 31].map(frameNumber), MIB);
    expect(spans.map(({ frames }) => frames.map((frame) => frame.checksum[0]))).toEqual([[0, 1, 2], [3], [9], [31]]);
  });
});

test('a page set agrees with a plain set, across its blocks', () => {
  const page = fc
    .tuple(fc.constantFrom(1, 3), fc.integer({ min: -40, max: 40 }))
    .map(([n, off]) => n * BLOCK_PAGES + off);
  const ranges = fc.array(fc.tuple(page, fc.nat(30)).map(([start, count]) => [start, start + count]));
  const expand = (runs) =>
    [...runs].flatMap(([start, end]) => Array.from({ length: end - start }, (_, n) => start + n));
  const holds = fc.property(ranges, ranges, page, (first, second, start) => {
    const set = PageSet.union([PageSet.of(first), PageSet.of(second)]);
    const plain = new Set(expand([...first, ...second]));
    expect(expand(set.runs())).toEqual([...plain].sort((a, b) => a - b));
    expect(expand(set.gaps(start, start + 50))).toEqual(expand([[start, start + 50]]).filter((n) => !plain.has(n)));
    expect(set.has(start)).toBe(plain.has(start));
  });
  fc.assert(holds, { seed: SEED });
});

describe('a working set', () => {
  const wake = (inherited, seen, maxBytes = MIB) => {
    const set = new WorkingSet({ bytes: maxBytes, predictedBytes: 0 }, () => [...inherited]);
    for (const range of seen) set.record(range);
    return set.runs(1000);
  };

  test('loses pages that several wakes in a row did without', () => {
    let runs = wake([], [[0, 10]]);
    for (let n = 1; n < MAX_IDLE_WAKES; n++) runs = wake(wake(runs, []), [[5, 20]]);
    expect(runs[0]).toEqual({ page: 0, pages: 5, age: MAX_IDLE_WAKES - 1 });
    expect(wake(runs, [[5, 20]])).toEqual([{ page: 5, pages: 15, age: 0 }]);
  });

  test('gives its room to the newest pages', () => {
    const inherited = [
      { page: 0, pages: 4, age: 2 },
      { page: 10, pages: 4, age: 0 },
    ];
    expect(wake(inherited, [[20, 24]], 8 * PAGE_BYTES).map(({ page }) => page)).toEqual([10, 20]);
  });
});
