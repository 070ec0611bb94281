import { close, closeSync, constants, openSync } from 'node:fs';
import koffi from 'koffi';
import { log } from '../shared/log.ts';
import { GUEST_ADDRESS } from '../shared/protocols/guest/addresses.ts';
import { checked, libc } from '../shared/system/libc.ts';
import { PACKET_MAX_BYTES, type Packet, parsePacket, Reassembly } from './packets.ts';
import { TUN_NAME } from './ruleset.ts';
import type { Place } from './sockets.ts';

const TUNSETIFF = 0x4004_54ca;
const [IFF_TUN, IFF_NO_PI] = [0x1, 0x1000];
const [IFREQ_BYTES, IFREQ_FLAGS_OFFSET] = [40, 16];
/** One guest gets this many packets read before the event loop moves on to others. */
const PACKETS_PER_TURN = 32;

const ioctl = libc.func('int ioctl(int fd, unsigned long request, void *argument)');
const read = libc.func('long read(int fd, void *buffer, size_t bytes)');
const write = libc.func('long write(int fd, const void *buffer, size_t bytes)');

const scratch = Buffer.allocUnsafeSlow(PACKET_MAX_BYTES);

/** The gateway's end of a VM's way out. */
export class Tun {
  readonly #poll: { close(): void };
  readonly #reassembly = new Reassembly();
  readonly #onPacket: (packet: Packet) => void;
  #fd: number | undefined;

  constructor(namespace: Place, onPacket: (packet: Packet) => void) {
    const fd = namespace.within(() => openSync('/dev/net/tun', constants.O_RDWR | constants.O_NONBLOCK));
    try {
      const request = Buffer.alloc(IFREQ_BYTES);
      request.write(TUN_NAME);
      request.writeUInt16LE(IFF_TUN | IFF_NO_PI, IFREQ_FLAGS_OFFSET);
      checked('TUNSETIFF', ioctl(fd, TUNSETIFF, request));
      this.#poll = koffi.node.poll(fd, { readable: true }, () => this.#receive());
    } catch (error) {
      closeSync(fd);
      throw error;
    }
    this.#fd = fd;
    this.#onPacket = onPacket;
  }

  /** A packet that cannot be written is lost, as on any link. */
  send(packet: Buffer): void {
    if (this.#fd !== undefined) write(this.#fd, packet, packet.length);
  }

  close(): void {
    if (this.#fd === undefined) return;
    this.#poll.close();
    // The kernel takes a lock and a grace period for this, which the event loop should not wait for.
    close(this.#fd, () => {});
    this.#fd = undefined;
  }

  #receive(): void {
    for (let count = 0; count < PACKETS_PER_TURN && this.#fd !== undefined; count++) {
      const bytes = read(this.#fd, scratch, scratch.length);
      if (bytes <= 0) return;
      try {
        const whole = this.#reassembly.add(Buffer.from(scratch.subarray(0, bytes)));
        const packet = whole && parsePacket(whole);
        if (packet?.from.address === GUEST_ADDRESS) this.#onPacket(packet);
      } catch (error) {
        log.warn('dropped a packet from a guest', { error });
      }
    }
  }
}
