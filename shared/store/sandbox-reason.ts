import type { SandboxItem } from './sandbox-item.ts';

export const AGENT_SILENT =
  'Its guest agent has not answered since it started, so it takes no commands. A reboot starts a new agent.';
const DESTROY_REFUSED =
  'A process in it asked for it to be destroyed. It was paused instead, because it was created without self_destroy.';
const NOT_SYNCED =
  'Its file system was not flushed before the pause. A resume loses nothing, but a cold one may lack its newest writes.';
const BOOTED_UNSYNCED = 'It booted a disk that had not been flushed when it was saved, and may lack its newest writes.';

/** All that a user should know is amiss with a sandbox, for its view and its audit trail. */
export function reasonOf(item: SandboxItem): string | undefined {
  const { status } = item;
  const sentences = [
    item.reason,
    item.destroy_refused && DESTROY_REFUSED,
    status === 'running' && item.agent_silent && AGENT_SILENT,
    status === 'running' && !item.reason && item.save_problem,
    status === 'paused' && item.saved?.unsynced && NOT_SYNCED,
    status === 'running' && item.booted_unsynced && BOOTED_UNSYNCED,
    item.flush_problem,
    item.disk_problem,
  ];
  return sentences.filter(Boolean).join(' ') || undefined;
}
