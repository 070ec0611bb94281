// Calls about the guest as a whole: its clock, entropy, memory and root file system.
import { openSync, readFileSync } from 'node:fs';
import { poll } from '../shared/async.ts';
import { TorporError } from '../shared/errors.ts';
import { SETTLE_WAIT_MS } from '../shared/protocols/guest/protocol.ts';
import { PAGE_BYTES } from '../shared/units.ts';
import { mapErrno } from './errors.ts';
import { checked, close, ioctl, libc, onThreadPool } from './syscalls.ts';

const CLOCK_REALTIME = 0;
const RNDADDENTROPY = 0x40085203;
const RNDRESEEDCRNG = 0x5207;
const EXT4_IOC_RESIZE_FS = 0x40086610;
const MLOCK_ONFAULT = 1;
const SECTOR_BYTES = 512;

const clockSetTime = libc.func('int clock_settime(int clock, void *time)');
const syncAll = libc.func('void sync()');

// Opened at the start, so that nothing a user later does to /dev can stop a wake.
const random = openSync('/dev/random', 'w');

export function setClock(nowMs: number): void {
  const time = BigInt64Array.of(BigInt(Math.floor(nowMs / 1000)), BigInt(nowMs % 1000) * 1_000_000n);
  checked('clock_settime', clockSetTime(CLOCK_REALTIME, time));
}

export function reseed(entropy: Buffer): void {
  const pool = Buffer.alloc(8 + entropy.length);
  pool.writeInt32LE(entropy.length * 8, 0);
  pool.writeInt32LE(entropy.length, 4);
  pool.set(entropy, 8);
  checked('RNDADDENTROPY', ioctl(random, RNDADDENTROPY, pool));
  checked('RNDRESEEDCRNG', ioctl(random, RNDRESEEDCRNG, null));
}

/** Keeps whatever the agent touches of its own program files in memory, so it answers while users' processes thrash. */
export function pinCode(): void {
  const lock = libc.func('int mlock2(uintptr_t start, size_t bytes, unsigned int flags)');
  for (const [, start, end] of readFileSync('/proc/self/maps', 'utf8').matchAll(/^(\w+)-(\w+) r-.* \/.*$/gm)) {
    checked('mlock2', lock(BigInt(`0x${start}`), BigInt(`0x${end}`) - BigInt(`0x${start}`), MLOCK_ONFAULT));
  }
}

let runningSync: Promise<unknown> = Promise.resolve();
let nextSync: Promise<unknown> | undefined;

/** Callers share the next flush that starts, so a stuck one takes up a single thread. */
export async function sync(): Promise<void> {
  nextSync ??= runningSync.then(() => {
    nextSync = undefined;
    runningSync = onThreadPool(syncAll);
    return runningSync;
  });
  await nextSync;
}

export async function growFilesystem(bytes: number): Promise<void> {
  const diskBytes = (): number => Number(readFileSync('/sys/block/vda/size', 'utf8')) * SECTOR_BYTES;
  if (!(await poll(() => diskBytes() >= bytes || undefined, { timeoutMs: SETTLE_WAIT_MS }))) {
    throw new TorporError('timeout', `The guest still sees a disk of ${diskBytes()} bytes, not ${bytes}.`);
  }
  const root = openSync('/', 'r');
  try {
    // The whole disk, since the kernel refuses a size below the present one.
    const blocks = BigUint64Array.of(BigInt(Math.floor(diskBytes() / PAGE_BYTES)));
    await mapErrno('grow the root file system', () => onThreadPool(ioctl, root, EXT4_IOC_RESIZE_FS, blocks));
  } finally {
    close(root);
  }
}
