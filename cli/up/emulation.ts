import { lookup } from 'node:dns/promises';
import { BlockList } from 'node:net';
import { emulationCause, refuseUnaskedEmulation } from '../../host-agent/emulation.ts';
import type { VmmChoice } from '../../shared/vmm-choices.ts';

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet('127.0.0.0', 8);
LOOPBACK.addAddress('::1', 'ipv6');

/** A name is judged by the addresses that it stands for. */
async function isLoopback(listen: string): Promise<boolean> {
  const found = await lookup(listen, { all: true }).catch((cause: unknown) => {
    throw new Error(`${listen} is not an address of this machine.`, { cause });
  });
  return (
    found.length > 0 && found.every(({ address, family }) => LOOPBACK.check(address, family === 6 ? 'ipv6' : 'ipv4'))
  );
}

/**
 * The VMM to tell a stack's host agents, which never fall back to emulation by themselves. A stack that only this
 * machine can reach asks for it on their behalf, and any other is refused as they would be.
 */
export async function vmmForHosts({
  listen,
  vmm,
}: {
  listen: string;
  vmm?: VmmChoice;
}): Promise<VmmChoice | undefined> {
  if (!emulationCause(vmm)) return vmm;
  if (!(await isLoopback(listen))) refuseUnaskedEmulation(vmm, `A stack that listens on ${listen}`);
  return 'emulation';
}
