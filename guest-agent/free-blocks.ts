// Asks the root file system which of its blocks are free, with FS_IOC_GETFSMAP. ext4 counts a block as free only once the
// journal has committed its release, so no recovery after a crash can need it again.
import { fstatSync, openSync, statSync } from 'node:fs';
import { FREE_RANGES_MAX } from '../shared/protocols/guest/protocol.ts';
import { PAGE_BYTES } from '../shared/units.ts';
import { close, ioctl, onThreadPool } from './syscalls.ts';

const FS_IOC_GETFSMAP = 0xc0c0583b;
/** The call takes a header, the lowest and highest keys, and room for records. All three are this many 32-bit words. */
const RECORD_WORDS = 16;
const [LOW_KEY, HIGH_KEY, FIRST_RECORD] = [RECORD_WORDS, 2 * RECORD_WORDS, 3 * RECORD_WORDS];
const [ROOM, FILLED] = [2, 3];
const [FLAGS, START, OWNER, LENGTH] = [1, 2, 4, 8];
const [SPECIAL_OWNER, LAST, OWNER_FREE] = [0x10, 0x20, 1];
const RECORDS_A_CALL = 1024;

const rootDisk = statSync('/dev/vda', { throwIfNoEntry: false })?.rdev;
const words = new Uint32Array(FIRST_RECORD + RECORDS_A_CALL * RECORD_WORDS);

function pagesAt(index: number): number {
  return ((words[index] as number) + (words[index + 1] as number) * 2 ** 32) / PAGE_BYTES;
}

/** Gives the first page and the page count of each free range, in order, as far as it gets before `endsAt`. */
export async function freeBlocks(endsAt: number): Promise<number[]> {
  const ranges: number[] = [];
  const root = openSync('/', 'r');
  try {
    // `pivot_root` moves the agent too, and the free blocks of another file system are in use on this disk.
    if (fstatSync(root).dev !== rootDisk) return [];
    words.fill(0, 0, FIRST_RECORD).fill(0xffffffff, HIGH_KEY, HIGH_KEY + LENGTH);
    words[ROOM] = RECORDS_A_CALL;
    for (let isDone = false; !isDone; ) {
      await onThreadPool(ioctl, root, FS_IOC_GETFSMAP, words);
      const end = FIRST_RECORD + (words[FILLED] as number) * RECORD_WORDS;
      let flags = LAST;
      for (let at = FIRST_RECORD; at < end; at += RECORD_WORDS) {
        flags = words[at + FLAGS] as number;
        const isFree = flags & SPECIAL_OWNER && words[at + OWNER] === OWNER_FREE && words[at + OWNER + 1] === 0;
        if (isFree) ranges.push(pagesAt(at + START), pagesAt(at + LENGTH));
      }
      // The next call goes on after the last record of this one.
      words.copyWithin(LOW_KEY, end - RECORD_WORDS, end);
      isDone = (flags & LAST) !== 0 || ranges.length >= 2 * FREE_RANGES_MAX || performance.now() > endsAt;
    }
  } finally {
    close(root);
  }
  return ranges.slice(0, 2 * FREE_RANGES_MAX);
}
