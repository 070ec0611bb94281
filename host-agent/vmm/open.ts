import { TorporError } from '../../shared/errors.ts';
import type { VmmChoice } from '../../shared/vmm-choices.ts';
import { kvmProblem } from '../system/cpu.ts';
import type { Backend } from './backend.ts';
import type { Vmm } from './driver.ts';
import { firecrackerBackend } from './firecracker/backend.ts';
import { findFirecracker } from './firecracker/binaries.ts';
import { type HostPaths, JailPool } from './jail-pool.ts';
import { JailedVmm } from './jailed-vmm.ts';
import { kvmAccess, qemuBackend } from './qemu/backend.ts';

export interface VmmOptions extends HostPaths {
  /** @default Firecracker where KVM works and its binaries are there, and otherwise QEMU */
  choice?: VmmChoice;
}

/** Needs root. Call `adopt` next, and `close` at the end. */
export async function openVmm(options: VmmOptions): Promise<Vmm> {
  return new JailedVmm(await chooseBackend(options.choice), await JailPool.open(options));
}

/** Starts no VM and changes nothing. */
export async function chooseBackend(choice?: VmmChoice): Promise<Backend> {
  if (choice === 'qemu-kvm') {
    const { problem } = kvmAccess();
    if (problem) throw new TorporError('unavailable', `qemu-kvm needs KVM, and here ${problem}.`);
  }
  if (choice === 'qemu' || choice === 'qemu-kvm' || choice === 'emulation')
    return qemuBackend({ emulate: choice === 'emulation' });
  choice satisfies 'firecracker' | undefined;
  const problem = kvmProblem();
  const binaries = problem ? undefined : findFirecracker();
  if (binaries) return firecrackerBackend(binaries);
  if (choice === undefined) return qemuBackend();
  throw new TorporError(
    'unavailable',
    problem
      ? `Firecracker needs KVM, and here ${problem}. For code that you trust, there is --vmm emulation.`
      : 'Firecracker is not installed. Name its binaries in FIRECRACKER_BIN and JAILER_BIN, or use --vmm qemu-kvm.',
  );
}
