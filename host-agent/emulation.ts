// QEMU's emulation is no security boundary, so a machine that serves others never falls back to it.
import type { VmmChoice } from '../shared/vmm-choices.ts';
import { hasVirtualisation, kvmProblem } from './system/cpu.ts';
import { findFirecracker } from './vmm/firecracker/binaries.ts';
import { kvmAccess } from './vmm/qemu/backend.ts';

const RISK = 'Emulation is not a security boundary: code in a sandbox may be able to take over this machine.';

/** Why this choice runs guests under emulation here, or `undefined` if it does not. */
export function emulationCause(choice: VmmChoice | undefined): string | undefined {
  if (choice === 'firecracker' || choice === 'qemu-kvm') return undefined;
  if (choice === 'emulation') return 'that was asked for';
  if (choice === undefined && !kvmProblem() && findFirecracker()) return undefined;
  return kvmAccess().problem;
}

/**
 * On a CPU without hardware virtualisation, `qemu` can mean nothing but emulation. On any other it means KVM, and a KVM
 * that does not work there is a fault for the operator to hear of.
 */
function namesEmulation(choice: VmmChoice | undefined): boolean {
  return choice === 'emulation' || (choice === 'qemu' && !hasVirtualisation());
}

/** Throws if guests would be emulated and `choice` does not ask for that. `who` is the subject of the message. */
export function refuseUnaskedEmulation(choice: VmmChoice | undefined, who: string): void {
  const cause = emulationCause(choice);
  if (!cause || namesEmulation(choice)) return;
  throw new Error(
    `${who} does not fall back to emulation, and here ${cause}. ${RISK} Make KVM work or, if you trust all that sandboxes run, ask for it with --vmm emulation (TORPOR_VMM=emulation).`,
  );
}

/** What to tell the operator at a start, if guests are emulated. */
export function emulationWarning(choice: VmmChoice | undefined): string | undefined {
  const cause = emulationCause(choice);
  return cause && `Guests run under emulation, because ${cause}. ${RISK} Run only code that you trust.`;
}
