import { TorporError } from '../errors.ts';

/** Guest ports that belong to the platform, such as the agent's. No preview, tunnel or peer reaches them. */
export const RESERVED_PORTS = { first: 1023, last: 1029 } as const;

const SSH_PORT = 22;
const VNC_PORTS = { first: 5900, last: 5907 } as const;

export function isReservedPort(port: number): boolean {
  return port >= RESERVED_PORTS.first && port <= RESERVED_PORTS.last;
}

/** A preview may be public, so it also stays away from remote logins. */
export function isPreviewPort(port: number): boolean {
  return !isReservedPort(port) && port !== SSH_PORT && (port < VNC_PORTS.first || port > VNC_PORTS.last);
}

/** The guest port that a path or a host name asks for. */
export function guestPort(text: string): number {
  const port = Number(text);
  if (!/^[1-9]\d*$/.test(text) || port > 65535) {
    throw new TorporError('invalid_request', 'port must be from 1 to 65535.', { port: 'must be from 1 to 65535' });
  }
  return unlessReserved(port);
}

export function unlessReserved(port: number): number {
  if (!isReservedPort(port)) return port;
  throw new TorporError('forbidden', `Ports ${RESERVED_PORTS.first} to ${RESERVED_PORTS.last} are reserved.`);
}
