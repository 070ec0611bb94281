// Which addresses the platform may contact on a user's behalf. Check the address that will be dialled, never a name.
import { existsSync, readFileSync } from 'node:fs';
import { BlockList, isIP } from 'node:net';
import { networkInterfaces } from 'node:os';
import { SECOND_MS } from '../units.ts';

export interface AddressRanges {
  /** Private ranges that are opened. An address of the machine itself is opened only by an entry of its own. */
  allow?: string[];
  /** Further ranges that are closed, such as the public addresses of a fleet. It wins over `allow`. */
  deny?: string[];
}

/** `allowed` is reachable only because the operator said so. */
export type AddressClass = 'public' | 'allowed' | 'refused';

const OWN_ADDRESSES_FRESH_MS = 5 * SECOND_MS;
const ROUTES_FILE = '/proc/thread-self/net/fib_trie';

function family(address: string): 'ipv4' | 'ipv6' {
  return isIP(address) === 6 ? 'ipv6' : 'ipv4';
}

function blockList(ranges: string[]): BlockList {
  const list = new BlockList();
  for (const range of ranges) {
    const [, address = '', length] = /^([^/%]+)(?:\/(\d{1,3}))?$/.exec(range) ?? [];
    const bits = family(address) === 'ipv6' ? 128 : 32;
    if (!isIP(address) || Number(length ?? 0) > bits) {
      throw new Error(`${JSON.stringify(range)} is not an address or a CIDR block.`);
    }
    list.addSubnet(address, Number(length ?? bits), family(address));
  }
  return list;
}

/** No setting opens these. */
const NEVER = blockList([
  '0.0.0.0/8', // Linux takes 0.0.0.0 for the machine itself.
  '100.64.0.0/10', // Sandboxes.
  '169.254.0.0/16', // Link-local, which has the clouds' metadata services.
  '168.63.129.16', // Azure's platform address.
  '224.0.0.0/3', // Multicast, reserved and broadcast.
  '::',
  'fd00:ec2::/32', // EC2's metadata service.
  'fe80::/10',
  'ff00::/8',
]);

const PRIVATE = blockList([
  '10.0.0.0/8',
  '127.0.0.0/8',
  '172.16.0.0/12',
  '192.0.0.0/24',
  '192.88.99.0/24',
  '192.168.0.0/16',
  '198.18.0.0/15',
  // Teredo and 6to4, which wrap an IPv4 address.
  '2001::/23',
  '2002::/16',
]);

const GLOBAL_IPV6 = blockList(['2000::/3']);

/** Node leaves out interfaces without a carrier, such as an idle Docker bridge, whose addresses answer all the same. */
function routedToSelf(): string[] {
  const routes = existsSync(ROUTES_FILE) ? readFileSync(ROUTES_FILE, 'latin1') : '';
  return [...routes.matchAll(/\|-- ([\d.]+)\n(?: +\/.*\n)*? +\/32 host LOCAL/g)].map(
    ([, address]) => address as string,
  );
}

export function machineAddresses(): string[] {
  const listed = Object.values(networkInterfaces()).flatMap((entries = []) => entries.map(({ address }) => address));
  return [...new Set([...listed, ...routedToSelf()])];
}

/** The items of a setting that is separated by commas or spaces. */
export function listIn(text: string | undefined): string[] {
  return text?.split(/[\s,]+/).filter(Boolean) ?? [];
}

export function rangesFromEnvironment(): AddressRanges {
  return { allow: listIn(process.env.TORPOR_EGRESS_ALLOW), deny: listIn(process.env.TORPOR_EGRESS_DENY) };
}

export class AddressPolicy {
  readonly #allowed: BlockList;
  readonly #allowedSingly: BlockList;
  readonly #denied: BlockList;
  readonly #findOwn: () => string[];
  #own = new BlockList();
  #ownReadAt = Number.NEGATIVE_INFINITY;

  constructor({ allow = [], deny = [] }: AddressRanges = {}, ownAddresses: () => string[] = machineAddresses) {
    this.#allowed = blockList(allow);
    this.#allowedSingly = blockList(allow.filter((range) => /^([^/]+|[\d.]+\/32|.*\/128)$/.test(range)));
    this.#denied = blockList(deny);
    this.#findOwn = ownAddresses;
  }

  /** Anything but a plain IPv4 or IPv6 address is refused. */
  classify(address: string): AddressClass {
    if (!isIP(address) || address.includes('%')) return 'refused';
    const isIn = (list: BlockList): boolean => list.check(address, family(address));
    if (isIn(NEVER) || isIn(this.#denied)) return 'refused';
    if (isIn(this.#ownAddresses())) return isIn(this.#allowedSingly) ? 'allowed' : 'refused';
    const isPublic = !isIn(PRIVATE) && (family(address) === 'ipv4' || isIn(GLOBAL_IPV6));
    if (isIn(this.#allowed)) return 'allowed';
    return isPublic ? 'public' : 'refused';
  }

  #ownAddresses(): BlockList {
    if (performance.now() - this.#ownReadAt > OWN_ADDRESSES_FRESH_MS) {
      this.#own = blockList(this.#findOwn());
      this.#ownReadAt = performance.now();
    }
    return this.#own;
  }
}
