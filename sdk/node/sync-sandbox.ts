import { syncOver } from '../../sync/engine.ts';
import type { SyncOptions, SyncReport } from '../../sync/types.ts';
import { SandboxChannel, type SyncSandbox } from './sync-channel.ts';

export type { SyncSandbox };

/**
 * Keeps a local folder and one in a sandbox the same. It resolves when they agree, with `once` or `dryRun`, and
 * otherwise when `signal` aborts. It throws a `SyncError` rather than pass on what looks like a loss.
 *
 * @example
 * const { conflicts, problems } = await sandbox.sync({ local: './app', remote: '/root/app', once: true });
 */
export async function sync(sandbox: SyncSandbox, options: SyncOptions): Promise<SyncReport> {
  const channel = new SandboxChannel(sandbox);
  // Anything else that is wrong with the path is refused with the other options.
  const isRelative = typeof options?.remote === 'string' && /^[^/~]/.test(options.remote);
  if (!isRelative) return syncOver(channel, options);
  return syncOver(channel, { ...options, remote: `${await channel.defaultFolder()}/${options.remote}` });
}
