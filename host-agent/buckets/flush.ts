// s3fs uploads a file within its `close` or `fsync`, and keeps nothing back. So a flush syncs the files that are still open,
// and waits for the closes under way.
import { hasCode, messageOf } from '../../shared/errors.ts';
import { OPEN_FILES_MAX } from '../../shared/protocols/guest/protocol.ts';
import type { Mount } from '../../shared/store/disks.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';
import type { Guest } from '../guest/guest.ts';
import { formatPaths, sanitize, type UploadTracker } from './upload-tracker.ts';

/** Leaves a pause or a detach time to answer within one lifecycle wait. */
const FLUSH_WAIT_MS = scaled(15 * SECOND_MS);
/** An additional wait, for the upload of files that are still open. */
const OPEN_FILES_WAIT_MS = scaled(15 * SECOND_MS);
/** A pause does not wait for a mount that is busy, and has uploaded nothing for this long. */
const QUIET_MS = scaled(2 * SECOND_MS);
/** Mounts that a pause has not looked at by then count as unflushed. */
const SURVEY_MS = scaled(3 * SECOND_MS);

const pathsOf = (mounts: Mount[]): string => mounts.map(({ mount_path }) => sanitize(mount_path)).join(', ');

/** The kernel says "deleted" of any name that it has dropped from its cache. */
function describeOpenFiles(paths: string[]): string {
  const names = [...new Set(paths.map((path) => path.replace(/ \(deleted\)$/, '')))];
  return `${formatPaths(names, OPEN_FILES_MAX)} ${names.length > 1 ? 'are' : 'is'} open for writing.`;
}

/** Puts what has been written to open files in the bucket, since their writers may never get to close them. */
export async function uploadOpenFiles(guest: Guest, mounts: Mount[]): Promise<void> {
  if (mounts.length === 0) return;
  const ids = mounts.map(({ id }) => id);
  // A failure is ignored, because the check of the mounts that follows names these files anyway.
  await guest.uploadOpenFiles(ids, OPEN_FILES_WAIT_MS).catch(() => {});
}

/**
 * Waits for uploads to end. Gives a sentence if some may not have. A close can download the rest of its file for long
 * before it uploads, and looks like a read until then. So if s3fs `isEnding`, only an idle mount is flushed.
 */
export async function unfinishedWork(
  guest: Guest,
  mounts: (Mount & { writes: UploadTracker })[],
  { openFiles, isEnding }: { openFiles: boolean; isEnding: () => boolean },
): Promise<string | undefined> {
  const deadline = performance.now() + FLUSH_WAIT_MS;
  const late = `had not ended after ${FLUSH_WAIT_MS / SECOND_MS} s.`;
  for (let busy = mounts; busy.length > 0; ) {
    const askedAt = performance.now();
    try {
      const ids = busy.map(({ id }) => id);
      const { idle, open } = await guest.settleMounts(
        ids,
        Math.min(QUIET_MS, Math.ceil(deadline - askedAt)),
        openFiles,
      );
      if (open.length > 0) return describeOpenFiles(open);
      if (idle && (busy === mounts || !isEnding())) return undefined;
    } catch (error) {
      // An agent that is too old to flush has mounted nothing.
      if (hasCode(error, 'not_implemented')) return undefined;
      return `The guest did not confirm a flush of ${pathsOf(busy)}. ${sanitize(messageOf(error))}`;
    }
    const uploading = busy.filter(({ writes }) => writes.activeAt >= askedAt);
    busy = isEnding() ? mounts : uploading;
    if (busy.length > 0 && performance.now() >= deadline) {
      const files = uploading.flatMap(({ writes }) => writes.uploading);
      const others = busy.filter((mount) => !uploading.includes(mount));
      return [
        files.length > 0 ? `The upload of ${formatPaths(files)} ${late}` : [],
        others.length > 0
          ? `A read or a close in ${pathsOf(others)} ${late} A file may not have reached the bucket.`
          : [],
      ]
        .flat()
        .join(' ');
    }
  }
  return undefined;
}

/** By mount id, why a guest that is about to stop may hold writes that the bucket lacks. It waits for nothing. */
export async function unflushedWork(guest: Guest | undefined, mounts: Mount[]): Promise<Record<string, string>> {
  const deadline = performance.now() + SURVEY_MS;
  const look = async (some: Mount[]): Promise<string | undefined> => {
    const unknown = `The guest did not confirm a flush of ${pathsOf(some)}.`;
    if (!guest || performance.now() >= deadline) return unknown;
    try {
      const ids = some.map(({ id }) => id);
      const { idle, open } = await guest.settleMounts(ids, 0, true);
      if (open.length > 0) return describeOpenFiles(open);
      return idle ? undefined : `A read or a close in ${pathsOf(some)} has not ended.`;
    } catch (error) {
      return hasCode(error, 'not_implemented') ? undefined : unknown;
    }
  };
  const found: Record<string, string> = {};
  if (mounts.length > 1 && !(await look(mounts))) return found;
  for (const mount of mounts) {
    const problem = await look([mount]);
    if (problem) found[mount.id] = problem;
  }
  return found;
}
