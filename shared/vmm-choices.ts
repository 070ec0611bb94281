/** What `--vmm` and `TORPOR_VMM` take. `qemu` uses KVM where it works, and the two after it each name one of its ways. */
export const VMM_CHOICES = ['firecracker', 'qemu', 'qemu-kvm', 'emulation'] as const;
export type VmmChoice = (typeof VMM_CHOICES)[number];

/** Reads `TORPOR_VMM`. Without it, the best VMM that works is used. */
export function vmmChoiceSetting(): VmmChoice | undefined {
  const value = process.env.TORPOR_VMM;
  const choice = VMM_CHOICES.find((name) => name === value);
  if (value && !choice) throw new Error(`TORPOR_VMM must be one of ${VMM_CHOICES.join(', ')}.`);
  return choice;
}
