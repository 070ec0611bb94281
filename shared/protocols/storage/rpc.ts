// The storage server's socket carries one JSON object a line. The server greets, and then answers calls in any order.
import { readFileSync } from 'node:fs';
import type { Socket } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import type { ServiceAddress } from '../../aws/clients.ts';
import type { ErrorCode } from '../../errors.ts';
import type { Storage } from './storage.ts';

/** A server outlives the agent that started it, so the two may be of different releases. */
export const RPC_VERSION = 1;
/** The exit code of a server that finds another one at work in its folder. */
export const EXIT_ALREADY_RUNNING = 3;

export interface StorageOptions extends CacheSettings {
  /** Holds the cache and the volumes. */
  dir: string;
  /** A short path that only root may enter, for the socket and the mount point. */
  runDir: string;
  bucket: { address: ServiceAddress; name: string };
}

export interface ServerMethods extends Storage {
  /** Makes every volume durable, unmounts, and ends the server. */
  shutdown(): Promise<void>;
}

export interface Greeting {
  version: number;
  pid: number;
}

export interface Call {
  id: number;
  method: keyof ServerMethods;
  args: unknown[];
}

export interface Answer {
  id: number;
  result?: unknown;
  error?: { code: ErrorCode; message: string; details: Record<string, unknown> };
}

export function serverPaths({ dir, runDir }: StorageOptions): Record<'socket' | 'mount' | 'lock' | 'log', string> {
  return {
    socket: join(runDir, 'storage.sock'),
    mount: join(runDir, 'volumes'),
    lock: join(dir, 'server.lock'),
    log: join(dir, 'server.log'),
  };
}

export function send(socket: Socket, message: Greeting | Call | Answer): void {
  socket.write(`${JSON.stringify(message)}\n`);
}

/** A socket that fails, or carries anything but JSON, is closed. */
export function receive<Message>(socket: Socket, onMessage: (message: Message) => void): void {
  createInterface({ input: socket })
    .on('error', () => socket.destroy())
    .on('line', (line) => {
      try {
        onMessage(JSON.parse(line));
      } catch {
        socket.destroy();
      }
    });
  socket.on('error', () => socket.destroy());
}

/** A killed server can linger with its files open, while one of its threads waits for a page of its own mount. */
export function isDead(pid: number): boolean {
  try {
    const stat = readFileSync(`/proc/${pid}/stat`, 'latin1');
    return 'ZX'.includes(stat.charAt(stat.lastIndexOf(')') + 2));
  } catch {
    return true;
  }
}

export interface CacheSettings {
  /** Folders of snapshots that are read before the bucket is asked. */
  seedDirs: readonly string[];
  /** Past this, what no volume uses is evicted. @default 20 GiB */
  cacheCapBytes?: number;
  /** The background fill's share of the network, for the whole host. 0 turns it off. @default 64 MiB */
  fillBytesPerSecond?: number;
  /** How long a woken guest has the processors to itself before the fill starts. @default 3 s */
  fillDelayMs?: number;
}
