import { closeSync, openSync } from 'node:fs';
import {
  GATEWAY_ADDRESS,
  GATEWAY_MAC,
  GUEST_ADDRESS,
  GUEST_MAC,
  PREFIX_LENGTH,
  TAP_NAME,
} from '../../shared/protocols/guest/addresses.ts';
import { checked, libc } from '../../shared/system/libc.ts';
import type { NetworkNamespace } from '../../shared/system/network-namespace.ts';

const TUNSETIFF = 0x4004_54ca;
const TUNSETPERSIST = 0x4004_54cb;
const TUNSETOWNER = 0x4004_54cc;
const IFF_TAP = 0x2;
const IFF_NO_PI = 0x1000;
const IFF_VNET_HDR = 0x4000;
const IFREQ_BYTES = 40;
const IFREQ_FLAGS_OFFSET = 16;

const ioctlWithBuffer = libc.func('int ioctl(int fd, unsigned long request, void *argument)');
const ioctlWithNumber = libc.func('int ioctl(int fd, unsigned long request, unsigned long argument)');

/** Input for `ip -batch`. With the neighbour entry, the first packet after a restore waits for no ARP. */
export const LINK_SETUP = [
  'link set lo up',
  `link set ${TAP_NAME} address ${GATEWAY_MAC} up`,
  `address add ${GATEWAY_ADDRESS}/${PREFIX_LENGTH} dev ${TAP_NAME}`,
  `neighbour add ${GUEST_ADDRESS} lladdr ${GUEST_MAC} dev ${TAP_NAME} nud permanent`,
].join('\n');

/** Makes the tap device and gives a descriptor for it. The device lasts as long as the namespace. */
export function createTap(namespace: NetworkNamespace): number {
  const fd = namespace.within(() => openSync('/dev/net/tun', 'r+'));
  try {
    const request = Buffer.alloc(IFREQ_BYTES);
    request.write(TAP_NAME);
    request.writeUInt16LE(IFF_TAP | IFF_NO_PI | IFF_VNET_HDR, IFREQ_FLAGS_OFFSET);
    checked('TUNSETIFF', ioctlWithBuffer(fd, TUNSETIFF, request));
    checked('TUNSETPERSIST', ioctlWithNumber(fd, TUNSETPERSIST, 1));
    return fd;
  } catch (error) {
    closeSync(fd);
    throw error;
  }
}

/** Lets `uid`, and no other unprivileged user, open the device by name. */
export function setTapOwner(fd: number, uid: number): void {
  checked('TUNSETOWNER', ioctlWithNumber(fd, TUNSETOWNER, uid));
}
