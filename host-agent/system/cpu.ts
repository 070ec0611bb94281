import { createHash } from 'node:crypto';
import { closeSync, existsSync, openSync, readSync } from 'node:fs';
import { messageOf } from '../../shared/errors.ts';
import { KIB } from '../../shared/units.ts';

export const KVM_DEVICE = '/dev/kvm';

/** Enough for the first processor's entry. Reading all of `/proc/cpuinfo` is slow on a large machine. */
const FIRST_CPU_BYTES = 8 * KIB;

function cpuField(name: string): string {
  const fd = openSync('/proc/cpuinfo', 'r');
  try {
    const buffer = Buffer.alloc(FIRST_CPU_BYTES);
    const text = buffer.toString('utf8', 0, readSync(fd, buffer));
    return new RegExp(`^${name}\\s*: (.*)$`, 'm').exec(text)?.[1] ?? '';
  } finally {
    closeSync(fd);
  }
}

/** A short name that two machines share only when they have the same processor model. */
export function cpuModel(): string {
  const brand = createHash('sha256').update(cpuField('model name')).digest('hex').slice(0, 6);
  return [...['vendor_id', 'cpu family', 'model', 'stepping'].map(cpuField), brand].join('-').replaceAll(' ', '');
}

/** The rate of the time stamp counter. Linux sets BogoMIPS to twice that in MHz, whatever the clock speed is now. */
export function tscKhz(): number {
  return Math.round(Number(cpuField('bogomips')) * 500);
}

export function hasVirtualisation(): boolean {
  return /\b(vmx|svm)\b/.test(cpuField('flags'));
}

/** Why KVM cannot run guests here, or `undefined` when it can. */
export function kvmProblem(): string | undefined {
  // Without the flag the device may still open and make VMs, in which a stock kernel crawls and then dies.
  if (!hasVirtualisation()) return 'the CPU shows neither vmx nor svm';
  if (!existsSync(KVM_DEVICE)) return `${KVM_DEVICE} is missing`;
  try {
    closeSync(openSync(KVM_DEVICE, 'r+'));
    return undefined;
  } catch (error) {
    return `${KVM_DEVICE} does not open (${messageOf(error)})`;
  }
}
