// The one exception to the address policy: under `torpor up`, the operator may register a store on the same machine.
import { AddressPolicy, machineAddresses, rangesFromEnvironment } from '../network/address-policy.ts';
import { addressesOf, connectDirectly, type Dial, firstToAnswer } from '../network/dial.ts';

function localTest(): (address: string) => boolean {
  if (process.env.TORPOR_LOCAL_STORES !== '1') return () => false;
  const policy = new AddressPolicy({
    allow: ['127.0.0.0/8', ...machineAddresses()],
    deny: rangesFromEnvironment().deny,
  });
  return (address) => policy.classify(address) === 'allowed';
}

export async function isLocalStore(host: string): Promise<boolean> {
  // The probe says what is wrong with a name that does not resolve.
  return process.env.TORPOR_LOCAL_STORES === '1' && (await addressesOf(host).catch(() => [])).some(localTest());
}

/** Reaches this machine and nothing else, whatever the name has come to mean. */
export const dialLocally: Dial = async (host, port, signal) => {
  const addresses = (await addressesOf(host)).filter(localTest());
  return firstToAnswer(addresses, (address) => connectDirectly(address, port, signal));
};
