import { syncOver } from '../../sync/engine.ts';
import type { SyncOptions, SyncReport } from '../../sync/types.ts';
import type { SandboxApi } from '../sandbox/api.ts';
import { SandboxChannel } from './sync-channel.ts';

/**
 * Keeps a local folder and one in a sandbox the same. It resolves when they agree, with `once` or `dryRun`, and
 * otherwise when `signal` aborts. It throws a `SyncError` rather than pass on what looks like a loss.
 *
 * @example
 * const { conflicts, problems } = await sandbox.sync({ local: './app', remote: '/root/app', once: true });
 */
export async function sync(api: SandboxApi, options: SyncOptions): Promise<SyncReport> {
  const channel = new SandboxChannel(api);
  // Anything else that is wrong with the path is refused with the other options.
  const isRelative = typeof options?.remote === 'string' && /^[^/~]/.test(options.remote);
  if (!isRelative) return syncOver(channel, options);
  return syncOver(channel, { ...options, remote: `${await channel.defaultFolder()}/${options.remote}` });
}
