import { once } from 'node:events';
import { existsSync, watch } from 'node:fs';
import { connect, type Socket } from 'node:net';
import { join } from 'node:path';
import { poll } from '../../shared/async.ts';
import { isErrno } from '../../shared/errors.ts';
import { REQUEST_TIMEOUT_MS } from './backend.ts';
import type { Jail } from './jail.ts';

export const SOCKET_NAME = 'vmm.sock';

/** Connects to a jail's VMM, waiting for one that is still starting. */
export async function connectToVmm(jail: Jail): Promise<Socket> {
  const path = join(jail.socketDir, SOCKET_NAME);
  if (!existsSync(path)) await waitForSocketFile(jail, path);
  const attempt = async (): Promise<Socket | undefined> => {
    const socket = connect(path);
    try {
      await once(socket, 'connect');
      return socket;
    } catch (error) {
      // The file appears a moment before the VMM listens on it.
      if (isErrno(error, 'ECONNREFUSED') && jail.alive) return undefined;
      throw error;
    }
  };
  const socket = await poll(attempt, { timeoutMs: REQUEST_TIMEOUT_MS, intervalMs: 1 });
  if (!socket) throw new Error('The VMM does not listen on its socket.');
  return socket;
}

async function waitForSocketFile(jail: Jail, path: string): Promise<void> {
  const watcher = watch(jail.socketDir);
  try {
    if (existsSync(path)) return;
    await Promise.race([once(watcher, 'change', { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }), jail.ended]);
  } catch (cause) {
    throw new Error(`The VMM did not open its socket in ${REQUEST_TIMEOUT_MS} ms.`, { cause });
  } finally {
    watcher.close();
  }
}
