// Debian strips its kernel, so the addresses come from the table of symbols that it exports to modules.
import {
  type Address,
  type FreeLists,
  type KernelLayout,
  LIST_HEAD_BYTES,
  PAGE_STRUCT_BYTES,
} from '../../shared/protocols/guest/kernel-layout.ts';
import { Btf, cString, missing } from './btf.ts';

/** Raise it when `readKernelLayout` gives something else, so that cached tools drives are built again. */
export const KERNEL_LAYOUT_VERSION = 1;

const SECTION_HEADER_BYTES = 64;
const EXPORT_BYTES = 12;
/** Each CPU keeps free blocks of these orders in a list for each migration type, and then huge pages. */
const CPU_ORDERS = [0, 1, 2, 3];
const HUGE_PAGE_ORDER = 9;
const HUGE_PAGE_LISTS = 2;

interface Section {
  name: string;
  address: bigint;
  bytes: Buffer;
}

function sectionsOf(elf: Buffer): Section[] {
  const headerAt = (index: number): number => Number(elf.readBigUInt64LE(0x28)) + index * SECTION_HEADER_BYTES;
  const contentOf = (at: number): Buffer =>
    elf.subarray(Number(elf.readBigUInt64LE(at + 24))).subarray(0, Number(elf.readBigUInt64LE(at + 32)));
  const names = contentOf(headerAt(elf.readUInt16LE(0x3e)));
  return Array.from({ length: elf.readUInt16LE(0x3c) }, (_, index) => headerAt(index)).map((at) => ({
    name: cString(names, elf.readUInt32LE(at)),
    address: elf.readBigUInt64LE(at + 16),
    bytes: contentOf(at),
  }));
}

/** Reads what the guest agent needs from an ELF `vmlinux`, which is always loaded at the addresses it was linked for. */
export function readKernelLayout(elf: Buffer): KernelLayout {
  const sections = sectionsOf(elf);
  const section = (name: string): Section => sections.find((each) => each.name === name) ?? missing(`${name} section`);
  const from = ({ address, bytes }: Section, wanted: bigint): Buffer => bytes.subarray(Number(wanted - address));
  const btf = new Btf(section('.BTF').bytes);
  const offset = (struct: string, member: string): number => btf.member(struct, member).offset;

  const exported = new Map<string, bigint>();
  for (const { address, bytes } of [section('__ksymtab'), section('__ksymtab_gpl')]) {
    const target = (at: number): bigint => address + BigInt(at + bytes.readInt32LE(at));
    for (let at = 0; at < bytes.length; at += EXPORT_BYTES) {
      exported.set(cString(from(section('__ksymtab_strings'), target(at + 4)), 0), target(at));
    }
  }
  const symbol = (name: string): bigint => exported.get(name) ?? missing(`symbol ${name}`);
  const hex = (address: bigint): Address => `0x${address.toString(16)}`;
  const initial = (address: bigint, at: number): bigint => from(section('.data'), address).readBigUInt64LE(at);
  // The kernel's own page table is not exported, but the first task starts out pointing at it.
  const kernelMemory = initial(symbol('init_task'), offset('task_struct', 'active_mm'));

  const cpuLists = btf.member('per_cpu_pages', 'lists');
  const cpuTypes = btf.constant('MIGRATE_PCPTYPES');
  const cpuListAt = (index: number): number => cpuLists.offset + index * LIST_HEAD_BYTES;
  const areas = btf.member('zone', 'free_area');
  const areaLists = btf.member('free_area', 'free_list');
  const zones = btf.member('pglist_data', 'node_zones');
  if (btf.sizeOf('page') !== PAGE_STRUCT_BYTES) missing(`struct page of ${PAGE_STRUCT_BYTES} bytes`);
  if (cpuLists.length !== CPU_ORDERS.length * cpuTypes + HUGE_PAGE_LISTS) missing('per-CPU lists of a known kind');

  return {
    symbols: {
      nodes: hex(symbol('node_data')),
      cpuOffsets: hex(symbol('__per_cpu_offset')),
      cpuCount: hex(symbol('nr_cpu_ids')),
      pageArray: hex(symbol('vmemmap_base')),
      directMap: hex(symbol('page_offset_base')),
      topShift: hex(symbol('pgdir_shift')),
      pageTable: hex(initial(kernelMemory, offset('mm_struct', 'pgd'))),
    },
    page: {
      list: offset('page', 'buddy_list'),
      order: offset('page', 'private'),
      type: offset('page', 'page_type'),
      references: offset('page', '_refcount'),
      buddyType: btf.constant('PGTY_buddy'),
    },
    node: {
      zones: zones.offset,
      zoneCount: zones.length,
      firstPage: offset('pglist_data', 'node_start_pfn'),
      spannedPages: offset('pglist_data', 'node_spanned_pages'),
    },
    zone: {
      bytes: btf.sizeOf('zone'),
      presentPages: offset('zone', 'present_pages'),
      cpuPages: offset('zone', 'per_cpu_pageset'),
      buddyLists: Array.from({ length: areas.length }, (_, order) => [
        areas.offset + order * btf.sizeOf('free_area') + areaLists.offset,
        areaLists.length,
        order,
      ]),
    },
    cpuLists: [
      ...CPU_ORDERS.map((order): FreeLists<number> => [cpuListAt(order * cpuTypes), cpuTypes, order]),
      [cpuListAt(CPU_ORDERS.length * cpuTypes), HUGE_PAGE_LISTS, HUGE_PAGE_ORDER],
    ],
  };
}
