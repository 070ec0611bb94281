// The search for free pages, against a small buddy allocator that can be stopped after any one of its stores.
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { PageSet } from '../../shared/snapshots/page-set.ts';
import { GIB, PAGE_BYTES } from '../../shared/units.ts';
import { findFreePages } from '../../storage-server/free-pages.ts';

const FIELDS = { list: 8, order: 40, type: 48, references: 52, buddyType: 0xf0 };
const PAGE_ARRAY = 0xffffea0000000000n;
const [BUDDY_HEADS, CPU_HEADS] = [0xffff888000100000n, 0xffff888000200000n];
const POISON = 0xdead000000000100n;
const ORDERS = [0, 1, 2, 3, 4, 5, 6];
const PAGES = 256;
const hex = (address) => `0x${address.toString(16)}`;

/** The pages from `base` on, whose structures lie just after them. `fileBase` is where they are in the memory file. */
class Kernel {
  structs = Buffer.alloc(PAGES * 64);
  heads = new Map();
  /** Stores that have yet to land. Those of one group may land in any order. */
  pending = [];
  /** What the code sees, with every pending store applied. */
  lists = new Map();
  used = new Map();
  written = new Set();

  constructor({ base = 1024, fileBase = base, bytes = GIB } = {}) {
    Object.assign(this, { base, fileBase, bytes });
    this.map = {
      page: FIELDS,
      pageArray: hex(PAGE_ARRAY),
      endPage: bytes / PAGE_BYTES + base - fileBase,
      pageArrays: [[base, PAGES, (base + PAGES) * PAGE_BYTES]],
      buddyLists: ORDERS.map((order) => [hex(this.headOf(BUDDY_HEADS, order)), 1, order]),
      cpuLists: ORDERS.slice(0, 4).map((order) => [hex(this.headOf(CPU_HEADS, order)), 1, order]),
    };
    for (let page = 0; page < PAGES; page += 64) this.addBuddy(page, 6);
    this.land();
  }

  headOf = (heads, order) => heads + BigInt(order * 16);
  listAt = (head) => this.lists.get(head) ?? this.lists.set(head, []).get(head);
  addressOf = (node) => (typeof node === 'bigint' ? node : PAGE_ARRAY + BigInt((this.base + node) * 64 + FIELDS.list));
  link = (node, side, to) => typeof node === 'number' && [node, FIELDS.list + 8 * side, 8, this.addressOf(to)];
  word = (page, field, value) => [page, FIELDS[field], 4, BigInt(value)];

  insert(head, page) {
    const list = this.listAt(head);
    const next = list[0] ?? head;
    list.unshift(page);
    return [this.link(page, 0, next), this.link(page, 1, head), this.link(next, 1, page)];
  }

  unlink(head, page) {
    const list = this.listAt(head);
    const at = list.indexOf(page);
    const [previous, next] = [list[at - 1] ?? head, list[at + 1] ?? head];
    list.splice(at, 1);
    return [
      this.link(previous, 0, next),
      this.link(next, 1, previous),
      this.link(page, 0, POISON),
      this.link(page, 1, POISON),
    ];
  }

  addBuddy(page, order) {
    const marks = [this.word(page, 'order', order), this.word(page, 'type', 0xf0000000)];
    this.pending.push([...marks, ...this.insert(this.headOf(BUDDY_HEADS, order), page)]);
  }

  takeBuddy(page, order) {
    const marks = [this.word(page, 'order', 0), this.word(page, 'type', 0xffffffff)];
    this.pending.push([...marks, ...this.unlink(this.headOf(BUDDY_HEADS, order), page)]);
  }

  /** Gives the page. Its user leaves something of its own where the order is kept. */
  allocate(order, leftover) {
    let [page] = order < 4 ? this.listAt(this.headOf(CPU_HEADS, order)) : [];
    if (page !== undefined) this.pending.push(this.unlink(this.headOf(CPU_HEADS, order), page));
    else {
      let from = ORDERS.find((each) => each >= order && this.listAt(this.headOf(BUDDY_HEADS, each)).length > 0);
      if (from === undefined) return undefined;
      [page] = this.listAt(this.headOf(BUDDY_HEADS, from));
      this.takeBuddy(page, from);
      while (from-- > order) this.addBuddy(page + 2 ** from, from);
    }
    this.pending.push([this.word(page, 'references', 1)], [this.word(page, 'order', leftover)]);
    return page;
  }

  release(page, order, toCpu) {
    this.pending.push([this.word(page, 'references', 0)]);
    if (toCpu && order < 4) return void this.pending.push(this.insert(this.headOf(CPU_HEADS, order), page));
    for (; order < 6 && this.listAt(this.headOf(BUDDY_HEADS, order)).includes(page ^ (2 ** order)); order++) {
      this.takeBuddy(page ^ (2 ** order), order);
      page &= ~(2 ** order);
    }
    this.addBuddy(page, order);
  }

  /** Lands the next store, and gives false when there is none. */
  step(pick = 0) {
    const group = this.pending[0];
    if (!group) return false;
    const [store] = group.splice(pick % group.length, 1);
    if (group.length === 0) this.pending.shift();
    if (!store) return true;
    const [page, offset, bytes, value] = store;
    if (bytes === 8) this.structs.writeBigUInt64LE(value, page * 64 + offset);
    else this.structs.writeUInt32LE(Number(value), page * 64 + offset);
    this.written.add(Math.floor(page / 64));
    return true;
  }

  land() {
    while (this.step());
  }

  isUsed = (page) => [...this.used].some(([first, order]) => page >= first && page < first + 2 ** order);

  async found(map = this.map) {
    const arrayAt = this.fileBase + PAGES;
    const pages = PageSet.of([...this.written].map((page) => [arrayAt + page, arrayAt + page + 1]));
    const read = async (offset, into) => {
      expect([...pages.gaps(offset / PAGE_BYTES, (offset + into.length) / PAGE_BYTES)]).toEqual([]);
      this.structs.copy(into, 0, offset - arrayAt * PAGE_BYTES);
    };
    const runs = [...(await findFreePages(map, { pages, read, bytes: this.bytes })).runs()];
    return runs.flatMap(([start, end]) => Array.from({ length: end - start }, (_, n) => start + n - this.fileBase));
  }
}

const ALL = Array.from({ length: PAGES }, (_, page) => page);
const scripts = fc.array(
  fc.record({
    isAllocation: fc.boolean(),
    order: fc.constantFrom(0, 0, 0, 1, 2, 4),
    leftover: fc.nat(6),
    pick: fc.nat(),
    toCpu: fc.boolean(),
    snapshot: fc.nat(4).map((n) => n === 0),
  }),
  { minLength: 20, maxLength: 60, size: 'max' },
);

async function play(kernel, script, { afterStore = async () => {}, afterCall = async (_step) => {} }) {
  for (const step of script) {
    const [first, order] = [...kernel.used][step.pick % kernel.used.size] ?? [];
    const isAllocation = step.isAllocation || first === undefined;
    const page = isAllocation ? kernel.allocate(step.order, step.leftover) : undefined;
    if (!isAllocation) {
      kernel.used.delete(first);
      kernel.release(first, order, step.toCpu);
    }
    for (let n = 0; kernel.step(step.pick >> (n % 24)); n++) await afterStore();
    if (page !== undefined) kernel.used.set(page, step.order);
    await afterCall(step);
  }
}

test('a page in use is never taken for free, wherever the kernel is stopped', async () => {
  const holds = fc.asyncProperty(scripts, async (script) => {
    const kernel = new Kernel();
    const afterStore = async () => {
      const wrong = (await kernel.found()).filter((page) => kernel.isUsed(page) || page < 0 || page >= PAGES);
      if (wrong.length > 0) throw new Error(`Pages ${wrong} are not free.`);
    };
    await play(kernel, script, { afterStore });
  });
  await fc.assert(holds, { seed: 20_261_231, numRuns: 25 });
});

test('every page freed since the last snapshot is found, from the structures that were written since', async () => {
  const holds = fc.asyncProperty(scripts, async (script) => {
    const kernel = new Kernel();
    const stored = new Set();
    const afterCall = async ({ snapshot }) => {
      for (const page of ALL.filter(kernel.isUsed)) stored.add(page);
      if (!snapshot) return;
      for (const page of await kernel.found()) stored.delete(page);
      kernel.written.clear();
      expect(ALL.filter((page) => stored.has(page))).toEqual(ALL.filter(kernel.isUsed));
    };
    await play(kernel, script, { afterCall });
  });
  await fc.assert(holds, { seed: 20_261_231, numRuns: 100 });
});

test('memory above the gap below 4 GiB is found where the file has it', async () => {
  const kernel = new Kernel({ base: (4 * GIB) / PAGE_BYTES, fileBase: (3 * GIB) / PAGE_BYTES, bytes: 4 * GIB });
  expect(await kernel.found()).toEqual(ALL);
  expect(await kernel.found({ ...kernel.map, endPage: kernel.map.endPage - 512 })).toEqual([]);
});

test('a map or structures that lie name no page outside the file, and the search ends', async () => {
  const word = fc.oneof(fc.bigInt(0n, 2n ** 64n - 1n), fc.constantFrom(0n, 10n, 0xf0000000n, BUDDY_HEADS, CPU_HEADS));
  const pointer = fc.nat(PAGES).map((page) => PAGE_ARRAY + BigInt((1024 + page) * 64 + FIELDS.list));
  const damage = fc.array(fc.tuple(fc.nat(PAGES * 8 - 1), fc.oneof(word, pointer)), { maxLength: 2000, size: 'max' });
  const holds = fc.asyncProperty(damage, fc.option(fc.maxSafeNat()), async (words, endPage) => {
    const kernel = new Kernel();
    for (const [index, value] of words) kernel.structs.writeBigUInt64LE(value, index * 8);
    const pageArrays = Array(100).fill(kernel.map.pageArrays[0]);
    const found = await kernel.found({ ...kernel.map, pageArrays, endPage: endPage ?? kernel.map.endPage });
    expect(found.filter((page) => page + kernel.fileBase >= kernel.bytes / PAGE_BYTES)).toEqual([]);
  });
  await fc.assert(holds, { seed: 20_261_231, numRuns: 100 });
});
