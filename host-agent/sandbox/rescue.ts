import { writeFile } from 'node:fs/promises';
import { DISK_SIZES_MIB } from '../../shared/catalog.ts';
import { startPointOf } from '../../shared/store/sandbox-item.ts';
import type { SavedState } from '../../shared/store/sandbox-state.ts';
import type { Host } from '../host.ts';
import { Stopwatch } from '../stopwatch.ts';
import type { HostedSandbox } from './hosted-sandbox.ts';

/** Every snapshot has device state. Nothing reads that of one whose disk is only ever booted. */
const NO_DEVICES = 'none';

/** Puts the disk that a dead VM left in the bucket, beside the sandbox's durable point and not in its place. */
export async function rescueDisk({ storage, vmm }: Host, hosted: HostedSandbox): Promise<SavedState | undefined> {
  const { uploader, name, ownership } = hosted;
  if (!uploader) return undefined;
  await hosted.dropMachine('Its host is being drained.');
  await hosted.volume.makeCold(new Stopwatch());
  const { id, statePath } = await storage.beginCapture(name);
  await writeFile(statePath, NO_DEVICES);
  await storage.sealCapture(name, id, []);
  const disk_mib = startPointOf(ownership.item)?.disk_mib ?? DISK_SIZES_MIB[0];
  const captured = { capture_id: id, taken_at: Date.now(), compatibility_key: vmm.compatibilityKey, disk_mib };
  return { ...(await uploader.store(captured)), disk_only: true };
}
