// How the host finds a frozen guest's free memory. The image build reads the kernel's layout from its binary, the guest
// agent turns that into the addresses of this boot, and the storage server reads the structures there.
import { TOOLS_DIR } from './layout.ts';

export const KERNEL_LAYOUT_NAME = 'kernel-layout.json';
export const KERNEL_LAYOUT_FILE = `${TOOLS_DIR}/${KERNEL_LAYOUT_NAME}`;

/** The kernel keeps one `struct page` of this size for each page of memory. */
export const PAGE_STRUCT_BYTES = 64;
/** A `struct list_head` is a pointer to the next entry and one to the entry before. */
export const LIST_HEAD_BYTES = 16;
/** A free block is 2^order pages. */
export const MAX_ORDER = 10;
export const PAGE_ARRAYS_MAX = 1024;
export const FREE_LISTS_MAX = 2048;
export const HEADS_IN_A_ROW_MAX = 16;

/** A kernel address in hex, since it has more bits than a JSON number keeps. */
export type Address = `0x${string}`;

/** Byte offsets within `struct page`. */
export interface PageFields {
  list: number;
  order: number;
  type: number;
  references: number;
  /** The top byte of `type` in the first page of a block that the buddy allocator has. */
  buddyType: number;
}

/** `count` list heads in a row, whose entries are free blocks of 2^`order` pages. */
export type FreeLists<Place = Address> = [first: Place, count: number, order: number];

/** What is fixed for one kernel binary. Numbers are byte offsets and sizes. */
export interface KernelLayout {
  symbols: Record<'nodes' | 'cpuOffsets' | 'cpuCount' | 'pageArray' | 'directMap' | 'topShift' | 'pageTable', Address>;
  page: PageFields;
  node: { zones: number; zoneCount: number; firstPage: number; spannedPages: number };
  zone: { bytes: number; presentPages: number; cpuPages: number; buddyLists: FreeLists<number>[] };
  /** Within each CPU's own store of free pages. */
  cpuLists: FreeLists<number>[];
}

/** What is fixed for one boot. A page's number is its physical address divided by its size. */
export interface MemoryMap {
  page: PageFields;
  /** The address of the structure of page 0. */
  pageArray: Address;
  /** The number of the page after the last. */
  endPage: number;
  /** Where the structures of `pages` pages from `first` on lie in physical memory, in order. */
  pageArrays: [first: number, pages: number, physicalAddress: number][];
  buddyLists: FreeLists[];
  cpuLists: FreeLists[];
}
