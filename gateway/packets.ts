// The few IPv4 packets that the gateway reads and writes itself. All that it reads comes from a guest.
import { addressNumber, addressText, type Endpoint } from '../shared/network/ipv4.ts';

const [ICMP, TCP, UDP] = [1, 6, 17];
const IP_HEADER_BYTES = 20;
const TCP_HEADER_BYTES = 20;
const UDP_HEADER_BYTES = 8;
const ICMP_HEADER_BYTES = 8;
export const PACKET_MAX_BYTES = 0xffff;
export const DATAGRAM_MAX_BYTES = PACKET_MAX_BYTES - IP_HEADER_BYTES - UDP_HEADER_BYTES;

const [MORE_FRAGMENTS, FRAGMENT_OFFSET] = [0x2000, 0x1fff];
const [SYN, RST, ACK] = [0x02, 0x04, 0x10];
const [DESTINATION_UNREACHABLE, PORT_UNREACHABLE] = [3, 3];
const VERSION_AND_LENGTH = 0x45;
const TIME_TO_LIVE = 64;

/** The first packet of a TCP connection, or a UDP datagram. */
export interface Packet {
  protocol: 'tcp' | 'udp';
  from: Endpoint;
  to: Endpoint;
  /** What follows the UDP header. Empty for TCP. */
  payload: Buffer;
  bytes: Buffer;
}

function headerBytes(packet: Buffer): number {
  return (packet.readUInt8(0) & 0x0f) * 4;
}

function isIpv4(packet: Buffer): boolean {
  if (packet.length < IP_HEADER_BYTES || packet.readUInt8(0) >> 4 !== 4) return false;
  return headerBytes(packet) >= IP_HEADER_BYTES && headerBytes(packet) <= packet.length;
}

export function parsePacket(bytes: Buffer): Packet | undefined {
  if (!isIpv4(bytes)) return undefined;
  const body = bytes.subarray(headerBytes(bytes));
  const end = (addressAt: number, portAt: number): Endpoint => ({
    address: addressText(bytes.readUInt32BE(addressAt)),
    port: body.readUInt16BE(portAt),
  });
  const isSyn = bytes[9] === TCP && body.length >= TCP_HEADER_BYTES && (body.readUInt8(13) & (SYN | RST | ACK)) === SYN;
  const isDatagram = bytes[9] === UDP && body.length >= UDP_HEADER_BYTES;
  if (!(isSyn || isDatagram) || body.readUInt16BE(2) === 0) return undefined;
  const payload = body.subarray(UDP_HEADER_BYTES, isSyn ? 0 : body.readUInt16BE(4));
  return { protocol: isSyn ? 'tcp' : 'udp', from: end(12, 0), to: end(16, 2), payload, bytes };
}

/** Joins fragments. The namespace's kernel has sorted them already, so one packet at a time is enough. */
export class Reassembly {
  #parts: Buffer[] = [];
  #bodyBytes = 0;

  /** Gives the whole packet once it is there. */
  add(fragment: Buffer): Buffer | undefined {
    if (!isIpv4(fragment)) return undefined;
    const flags = fragment.readUInt16BE(6);
    const offset = (flags & FRAGMENT_OFFSET) * 8;
    if (offset === 0 && !(flags & MORE_FRAGMENTS)) return fragment;
    if (offset === 0) [this.#parts, this.#bodyBytes] = [[fragment.subarray(0, headerBytes(fragment))], 0];
    const body = fragment.subarray(headerBytes(fragment));
    const follows = this.#parts[0]?.readUInt16BE(4) === fragment.readUInt16BE(4) && offset === this.#bodyBytes;
    if (!follows || body.length === 0 || offset + body.length > PACKET_MAX_BYTES - IP_HEADER_BYTES) return undefined;
    this.#parts.push(body);
    this.#bodyBytes += body.length;
    return flags & MORE_FRAGMENTS ? undefined : Buffer.concat(this.#parts.splice(0));
  }
}

function checksum(bytes: Buffer, start: number = 0): number {
  let sum = start;
  for (let at = 0; at < bytes.length; at += 2) sum += ((bytes[at] as number) << 8) | (bytes[at + 1] ?? 0);
  while (sum > 0xffff) sum = (sum & 0xffff) + Math.floor(sum / 0x10000);
  return ~sum & 0xffff;
}

let nextId = 0;

/** Wraps `body`, and fills in the checksum at `checksumAt` within it. */
function wrap(protocol: number, from: Endpoint, to: Endpoint, body: Buffer, checksumAt: number): Buffer {
  const [source, destination] = [addressNumber(from.address), addressNumber(to.address)];
  const pseudoHeader = protocol === ICMP ? 0 : (source % 0xffff) + (destination % 0xffff) + protocol + body.length;
  body.writeUInt16BE(checksum(body, pseudoHeader) || 0xffff, checksumAt);
  const header = Buffer.alloc(IP_HEADER_BYTES);
  header.writeUInt8(VERSION_AND_LENGTH, 0);
  header.writeUInt16BE(IP_HEADER_BYTES + body.length, 2);
  nextId = (nextId + 1) & 0xffff;
  header.writeUInt16BE(nextId, 4);
  header.set([TIME_TO_LIVE, protocol], 8);
  header.writeUInt32BE(source, 12);
  header.writeUInt32BE(destination, 16);
  header.writeUInt16BE(checksum(header), 10);
  return Buffer.concat([header, body]);
}

function withPorts(bytes: number, from: Endpoint, to: Endpoint): Buffer {
  const body = Buffer.alloc(bytes);
  body.writeUInt16BE(from.port, 0);
  body.writeUInt16BE(to.port, 2);
  return body;
}

export function datagram(from: Endpoint, to: Endpoint, payload: Buffer): Buffer {
  const body = withPorts(UDP_HEADER_BYTES + payload.length, from, to);
  body.writeUInt16BE(body.length, 4);
  payload.copy(body, UDP_HEADER_BYTES);
  return wrap(UDP, from, to, body, 6);
}

/** What a closed port would answer: a reset for TCP, and "port unreachable" for UDP. */
export function refusalOf({ protocol, from, to, bytes }: Packet): Buffer {
  if (protocol === 'udp') {
    const body = Buffer.concat([Buffer.alloc(ICMP_HEADER_BYTES), bytes.subarray(0, headerBytes(bytes) + 8)]);
    body.set([DESTINATION_UNREACHABLE, PORT_UNREACHABLE]);
    return wrap(ICMP, to, from, body, 2);
  }
  const body = withPorts(TCP_HEADER_BYTES, to, from);
  body.writeUInt32BE((bytes.readUInt32BE(headerBytes(bytes) + 4) + 1) >>> 0, 8);
  body.set([(TCP_HEADER_BYTES / 4) << 4, RST | ACK], 12);
  return wrap(TCP, to, from, body, 16);
}
