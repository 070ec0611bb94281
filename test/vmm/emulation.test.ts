import { expect, test, vi } from 'vitest';
import { vmmForHosts } from '../../cli/up/emulation.ts';
import { emulationWarning, refuseUnaskedEmulation } from '../../host-agent/emulation.ts';
import { chooseBackend } from '../../host-agent/vmm/open.ts';

const MACHINES = {
  'working KVM': { virtualisation: true, problem: undefined },
  'broken KVM': { virtualisation: true, problem: '/dev/kvm is missing' },
  'no virtualisation': { virtualisation: false, problem: 'the CPU shows neither vmx nor svm' },
};

const machine = vi.hoisted(() => ({}));
vi.mock('../../host-agent/system/cpu.ts', async (original) => ({
  ...(await original()),
  KVM_DEVICE: '/dev/null',
  kvmProblem: () => machine.problem,
  hasVirtualisation: () => machine.virtualisation,
}));

async function outcomeOf(choice) {
  try {
    refuseUnaskedEmulation(choice, 'A host');
    const { description } = await chooseBackend(choice);
    const isEmulated = description.includes('under emulation');
    expect(emulationWarning(choice) !== undefined).toBe(isEmulated);
    return isEmulated ? 'emulates' : 'KVM';
  } catch (error) {
    if (!error.message.includes(`here ${machine.problem}.`)) throw error;
    return 'refuses';
  }
}

test.each([
  ['working KVM', { default: 'KVM', qemu: 'KVM', 'qemu-kvm': 'KVM', emulation: 'emulates' }],
  ['broken KVM', { default: 'refuses', qemu: 'refuses', 'qemu-kvm': 'refuses', emulation: 'emulates' }],
  ['no virtualisation', { default: 'refuses', qemu: 'emulates', 'qemu-kvm': 'refuses', emulation: 'emulates' }],
])('a host with %s emulates only when that is asked for', async (name, expected) => {
  Object.assign(machine, MACHINES[name]);
  const outcomes = {};
  for (const choice of Object.keys(expected))
    outcomes[choice] = await outcomeOf(choice === 'default' ? undefined : choice);
  expect(outcomes).toEqual(expected);
});

test('a stack falls back only on loopback, however the address is written', async () => {
  Object.assign(machine, MACHINES['broken KVM']);
  for (const listen of ['127.0.0.1', '127.8.9.10', 'localhost', '::1', '::ffff:127.0.0.1']) {
    expect(await vmmForHosts({ listen }), listen).toBe('emulation');
  }
  for (const listen of ['0.0.0.0', '0', '::', '192.0.2.1', '::ffff:192.0.2.1']) {
    await expect(vmmForHosts({ listen })).rejects.toThrow(`listens on ${listen} does not fall back to emulation`);
    expect(await vmmForHosts({ listen, vmm: 'emulation' })).toBe('emulation');
  }
  Object.assign(machine, MACHINES['working KVM']);
  expect(await vmmForHosts({ listen: '0.0.0.0' })).toBeUndefined();
});
