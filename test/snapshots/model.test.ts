import { randomUUID } from 'node:crypto';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { KIB, MIB, PAGE_BYTES } from '../../shared/units.ts';
import { noise, ROOT_BYTES, readAll, saveAs, sha256, useWorld } from './support.ts';

const MEMORY_PAGES = 128;
const world = useWorld();

/** Few kinds of content, so that pages are often zeroed, or changed back to what they were. */
const content = (kind, bytes) => (kind < 3 ? Buffer.alloc(bytes, kind) : noise(kind, bytes));
const step = (name, fields = {}) => fc.record({ name: fc.constant(name), ...fields });
const weighted = (weight, arbitrary) => ({ weight, arbitrary });
const pages = (max) => fc.nat(max).map((count) => count * PAGE_BYTES);
const steps = fc.oneof(
  weighted(4, step('write', { offset: fc.nat(ROOT_BYTES), bytes: fc.nat(9 * KIB), kind: fc.nat(5) })),
  weighted(4, step('write', { offset: pages(200), bytes: pages(100), kind: fc.nat(5) })),
  weighted(5, step('touch', { page: fc.nat(MEMORY_PAGES - 40), count: fc.nat(40), kind: fc.nat(5) })),
  weighted(2, step('read', { offset: fc.nat(ROOT_BYTES), bytes: fc.nat(300 * KIB) })),
  weighted(
    3,
    step('cache', { offset: pages(200), page: fc.nat(MEMORY_PAGES - 40), count: fc.nat(40), flaw: fc.nat(40) }),
  ),
  weighted(4, step('seal')),
  weighted(
    4,
    step('sealTrimmed', { free: fc.tuple(pages(200), pages(100)), retaken: fc.tuple(pages(200), pages(30)) }),
  ),
  weighted(4, step('upload', { pick: fc.nat(), failingPut: fc.constantFrom(null, null, 'packs', 'manifests') })),
  weighted(4, step('commit', { pick: fc.nat() })),
  weighted(2, step('move', { pick: fc.nat() })),
  step('remember', { page: fc.nat(MEMORY_PAGES - 40) }),
  step('abandonCapture'),
  step('grow'),
  step('reboot'),
  step('restart'),
);

/** A guest on one host, beside plain buffers that say what it should have. */
class Run {
  lineage = randomUUID();
  disk = Buffer.concat([world.rootImage, Buffer.alloc(MIB)]);
  memory = Buffer.alloc(MEMORY_PAGES * PAGE_BYTES);
  /** The offsets of the disk's free pages. */
  free = new Set();
  dirty = [];
  captures = [];
  uploads = [];
  snapshots = [];
  /** What the memory file has to keep showing, whatever is committed. */
  mapped = undefined;

  async start() {
    this.host = await world.host();
    this.volume = await this.host.boot('v', { diskBytes: this.disk.length, memoryBytes: this.memory.length });
  }

  async write({ offset, bytes, kind }) {
    // A file system writes a free block whole before it uses any of it.
    for (const at of this.free) if (bytes > 0 && at < offset + bytes && at + PAGE_BYTES > offset) await this.take(at);
    content(kind, bytes).copy(this.disk, offset);
    await this.volume.disk.write(offset, content(kind, bytes));
  }

  async take(at) {
    this.free.delete(at);
    await this.write({ offset: at, bytes: PAGE_BYTES, kind: 2 });
  }

  touch({ page, count, kind }) {
    content(kind, count * PAGE_BYTES).copy(this.memory, page * PAGE_BYTES);
    if (count > 0) this.dirty.push([page * PAGE_BYTES, (page + count) * PAGE_BYTES]);
  }

  async read({ offset, bytes }) {
    const seen = Buffer.from(this.disk);
    seen.set(await readAll(this.volume.disk, bytes, offset), offset);
    expect(sha256(this.withoutFree(seen))).toBe(sha256(this.withoutFree(this.disk)));
  }

  /** Reads the disk into memory, and changes one byte that no fingerprint covers. */
  async cache({ offset, page, count, flaw }) {
    const bytes = await readAll(this.volume.disk, count * PAGE_BYTES, offset);
    if (flaw < count) bytes[flaw * PAGE_BYTES + 50] ^= 1;
    bytes.copy(this.memory, page * PAGE_BYTES);
    if (count > 0) this.dirty.push([page * PAGE_BYTES, (page + count) * PAGE_BYTES]);
  }

  remember({ page }) {
    this.volume.recordWorkingSet([[page * PAGE_BYTES, (page + 30) * PAGE_BYTES]]);
  }

  abandonCapture() {
    return this.volume.beginCapture();
  }

  /** The guest reports free blocks, and then writes before it is stopped. Those that it did not write become zeros. */
  async sealTrimmed({ free: [start, length], retaken: [offset, bytes] }) {
    const capture = await this.volume.beginCapture();
    for (let at = start; at < start + length; at += PAGE_BYTES) this.free.add(at);
    await this.write({ offset, bytes, kind: 4 });
    await this.seal(undefined, capture, { diskPages: [[start / PAGE_BYTES, (start + length) / PAGE_BYTES]] });
  }

  /** The disk as a snapshot has it, given that a running guest may still see old bytes in its free blocks. */
  withoutFree(disk) {
    const copy = Buffer.from(disk);
    for (const at of this.free) copy.fill(0, at, at + PAGE_BYTES);
    return copy;
  }

  async seal(_fields, begun, free) {
    const state = randomUUID();
    const changes = this.dirty.splice(0).map(([start, end]) => [start, this.memory.subarray(start, end)]);
    const capture = begun ?? (await this.volume.beginCapture());
    const { id } = capture;
    await this.volume.sealCapture(id, await saveAs(capture, changes, state), free);
    this.captures.push({ id, state, disk: this.withoutFree(this.disk), memory: Buffer.from(this.memory) });
    expect(this.volume.stats().diskChanged).toBe(false);
  }

  async upload({ pick, failingPut }) {
    if (this.captures.length === 0) await this.seal();
    const capture = this.captures[pick % this.captures.length];
    const ref = `${this.lineage}/${randomUUID()}`;

    this.host.bucket.intercept = ({ method, key }, send) =>
      method === 'put' && failingPut && (failingPut === 'packs' || key.includes(failingPut))
        ? Promise.reject(new Error('refused'))
        : send();
    const uploading = this.volume.upload(capture.id, ref);
    if (failingPut !== null) return expect(uploading).rejects.toMatchObject({ code: 'unavailable' });
    await uploading;
    this.uploads.push({ ref, ...capture });
    this.snapshots.push({ ref, ...capture });
  }

  async commit({ pick }) {
    if (this.uploads.length === 0) await this.upload({ pick, failingPut: null });
    const { ref, id } = this.uploads[pick % this.uploads.length];
    await this.volume.commit(ref);
    this.captures = this.captures.filter((capture) => capture.id > id);
    this.uploads = this.uploads.filter((upload) => upload.id > id);
    expect(this.volume.summary).toEqual({ committed: ref, sealedCaptureId: this.captures.at(-1)?.id });
  }

  async grow() {
    this.disk = Buffer.concat([this.disk, Buffer.alloc(PAGE_BYTES)]);
    await this.volume.growDisk(this.disk.length);
  }

  async move({ pick }) {
    if (this.snapshots.length === 0) return;
    const { ref, disk, memory } = this.snapshots[pick % this.snapshots.length];
    await this.host.close();
    this.host = await world.host();
    this.disk = Buffer.concat([disk], this.disk.length);
    this.free.clear();
    this.volume = await this.host.restore('v', ref, this.disk.length);
    Object.assign(this, { memory: Buffer.from(memory), mapped: memory, dirty: [], captures: [], uploads: [] });
  }

  async reboot() {
    // The captures go, and with them what they said was free.
    for (const at of this.free) await this.take(at);
    await this.volume.makeCold({ memoryBytes: this.memory.length, assets: world.assets });
    this.memory.fill(0);
    Object.assign(this, { mapped: undefined, dirty: [], captures: [], uploads: [] });
  }

  async restart() {
    await this.host.close();
    this.host = await world.host({ dir: this.host.dir });
    this.volume = await this.host.store.volume('v');
    Object.assign(this, { mapped: undefined, uploads: [] });
  }

  async checkEverything() {
    await this.read({ offset: 0, bytes: this.disk.length });
    if (this.mapped) expect(sha256(await readAll(this.volume.files.restore.memory))).toBe(sha256(this.mapped));
    for (const host of [this.host, await world.host()]) {
      for (const { ref, disk, memory, state } of this.snapshots) {
        const { files, disk: restored } = await host.restore('check', ref, this.disk.length);
        expect(sha256(await readAll(restored))).toBe(sha256(Buffer.concat([disk], this.disk.length)));
        expect(sha256(await readAll(files.restore.memory))).toBe(sha256(memory));
        expect(String(await readAll(files.restore.state))).toBe(state);
        await host.store.detach('check');
      }
      await host.close();
    }
  }
}

test('any order of writes, deletions, captures, failed uploads, commits, moves and restarts keeps every byte', async () => {
  const holds = fc.asyncProperty(fc.array(steps, { minLength: 10, maxLength: 40, size: 'max' }), async (script) => {
    const run = new Run();
    await run.start();
    for (const { name, ...fields } of script) await run[name](fields);
    await run.checkEverything();
  });
  await fc.assert(holds, { seed: 20_261_225, numRuns: 25, endOnFailure: true });
});
