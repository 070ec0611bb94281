// Finds where this boot put the structures that say which pages are free. None of them moves afterwards.
import { closeSync, openSync, readFileSync, readSync } from 'node:fs';
import {
  type Address,
  type FreeLists,
  KERNEL_LAYOUT_FILE,
  type KernelLayout,
  type MemoryMap,
  PAGE_STRUCT_BYTES,
} from '../shared/protocols/guest/kernel-layout.ts';
import { MIB, PAGE_BYTES } from '../shared/units.ts';

const PT_LOAD = 1;
const PROGRAM_HEADER_BYTES = 56;
const [PRESENT, HUGE, FRAME_MASK] = [1n, 0x80n, 0xf_ffff_ffff_f000n];
const [LEVEL_BITS, PAGE_BITS] = [9n, 12n];
/** The page structures of 128 MiB of memory, which the kernel allocates in one piece. */
const ARRAY_BYTES = 2 * MIB;

type ReadWord = (address: bigint) => bigint;

/** `/proc/kcore` is the kernel's address space as an ELF core file. */
function wordReader(fd: number): ReadWord {
  const read = (position: bigint, bytes: number): Buffer => {
    const buffer = Buffer.alloc(bytes);
    readSync(fd, buffer, 0, bytes, position);
    return buffer;
  };
  const header = read(0n, 64);
  const table = read(header.readBigUInt64LE(0x20), header.readUInt16LE(0x38) * PROGRAM_HEADER_BYTES);
  return (address) => {
    for (let at = 0; at < table.length; at += PROGRAM_HEADER_BYTES) {
      const into = address - table.readBigUInt64LE(at + 16);
      if (table.readUInt32LE(at) !== PT_LOAD || into < 0n || into >= table.readBigUInt64LE(at + 32)) continue;
      return read(table.readBigUInt64LE(at + 8) + into, 8).readBigUInt64LE();
    }
    throw new Error(`The kernel has nothing at ${hex(address)}.`);
  };
}

function hex(address: bigint): Address {
  return `0x${BigInt.asUintN(64, address).toString(16)}`;
}

/** Walks the kernel's page table, which has four or five levels. */
function translator({ symbols }: KernelLayout, word: ReadWord): (address: bigint) => number | undefined {
  const directMap = word(BigInt(symbols.directMap));
  const topShift = BigInt.asUintN(32, word(BigInt(symbols.topShift)));
  return (address) => {
    for (let [table, shift] = [BigInt(symbols.pageTable), topShift]; ; shift -= LEVEL_BITS) {
      const entry = word(table + 8n * BigInt.asUintN(Number(LEVEL_BITS), address >> shift));
      if (!(entry & PRESENT)) return undefined;
      const frame = entry & FRAME_MASK;
      if (shift === PAGE_BITS || entry & HUGE) {
        return Number(((frame >> shift) << shift) + BigInt.asUintN(Number(shift), address));
      }
      table = directMap + frame;
    }
  };
}

function locate(layout: KernelLayout, word: ReadWord): MemoryMap {
  const { symbols, node, zone } = layout;
  const field = (base: bigint, offset: number): bigint => word(base + BigInt(offset));
  const place = (base: bigint, lists: FreeLists<number>[]): FreeLists[] =>
    lists.map(([offset, count, order]) => [hex(base + BigInt(offset)), count, order]);

  // A guest has one NUMA node.
  const nodeAt = word(BigInt(symbols.nodes));
  const endPage = Number(field(nodeAt, node.firstPage) + field(nodeAt, node.spannedPages));
  const zones = Array.from({ length: node.zoneCount }, (_, index) => nodeAt + BigInt(node.zones + index * zone.bytes));
  const used = zones.filter((zoneAt) => field(zoneAt, zone.presentPages) > 0n);
  const cpuCount = Number(BigInt.asUintN(32, word(BigInt(symbols.cpuCount))));
  const cpuOffsets = Array.from({ length: cpuCount }, (_, cpu) => field(BigInt(symbols.cpuOffsets), 8 * cpu));

  const pageArray = word(BigInt(symbols.pageArray));
  const translate = translator(layout, word);
  const pageArrays: MemoryMap['pageArrays'] = [];
  const pages = ARRAY_BYTES / PAGE_STRUCT_BYTES;
  for (let first = 0; first < endPage; first += pages) {
    const start = pageArray + BigInt(first * PAGE_STRUCT_BYTES);
    const physical = translate(start);
    // The gap below 4 GiB has no structures.
    if (physical === undefined) continue;
    const isOnePiece = translate(start + BigInt(ARRAY_BYTES - PAGE_BYTES)) === physical + ARRAY_BYTES - PAGE_BYTES;
    if (isOnePiece) pageArrays.push([first, Math.min(pages, endPage - first), physical]);
  }

  return {
    page: layout.page,
    pageArray: hex(pageArray),
    endPage,
    pageArrays,
    buddyLists: used.flatMap((zoneAt) => place(zoneAt, zone.buddyLists)),
    cpuLists: used.flatMap((zoneAt) => {
      const first = field(zoneAt, zone.cpuPages);
      return cpuOffsets.flatMap((offset) => place(first + offset, layout.cpuLists));
    }),
  };
}

export function findMemoryMap(): MemoryMap {
  const fd = openSync('/proc/kcore', 'r');
  try {
    return locate(JSON.parse(readFileSync(KERNEL_LAYOUT_FILE, 'utf8')), wordReader(fd));
  } finally {
    closeSync(fd);
  }
}
