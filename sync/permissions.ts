// Which permissions each side gets. The sandbox gets the local ones as they are. The local side takes the sandbox's
// only as far as they open nothing to other users: a new entry is under the umask, and an old one gains no readers.
import { type Content, type Entry, FILE_BITS, type FileEntry, FOLDER_BITS, type FolderEntry } from './protocol.ts';
import type { Agreed } from './state.ts';
import type { SyncMode, SyncSide } from './types.ts';

const OWNER = 0o700;
const [SHARED_READ, SHARED_WRITE, SHARED_RUN] = [0o044, 0o022, 0o011];
const WORLD_WRITE = 0o002;

type Moded = FileEntry | FolderEntry;

export function hasMode(entry: Entry | undefined): entry is Moded {
  return entry?.kind === 'file' || entry?.kind === 'folder';
}

export function isExecutable(mode: number): boolean {
  return (mode & 0o100) !== 0;
}

/** Sets or clears the executable bits. Whoever may read the file may then run it. */
export function withExecutable(mode: number, executable: boolean): number {
  if (executable === isExecutable(mode)) return mode;
  return executable ? mode | 0o100 | ((mode & SHARED_READ) >> 2) : mode & 0o666;
}

function limitedLocally(mode: number, kind: Moded['kind'], present: number | undefined): number {
  const least = kind === 'file' ? FILE_BITS : FOLDER_BITS;
  if (present === undefined) return (mode & ~(process.umask() | WORLD_WRITE)) | least;
  const shared = mode & present & (SHARED_READ | SHARED_WRITE);
  const mayRun = (present & SHARED_RUN) | ((shared & SHARED_READ) >> 2);
  return (mode & OWNER) | shared | (mode & mayRun) | least;
}

/** For an entry that is new on `side`, or takes the place of `old` in a conflict. A link has no permissions. */
export function modeOfArrival(side: SyncSide, entry: Content, old: Content | undefined): number {
  if (!hasMode(entry)) return 0o777;
  if (side === 'remote') return entry.mode;
  return limitedLocally(entry.mode, entry.kind, hasMode(old) && old.kind === entry.kind ? old.mode : undefined);
}

/** When neither side's permissions are clearly the newer, others keep only the access that both sides give them. */
function merged({ local, remote }: Record<SyncSide, Moded>, wasExecutable: boolean | undefined, way: SyncMode): number {
  const shared = local.mode & remote.mode;
  const mode = ((local.mode | remote.mode) & 0o600) | shared;
  if (isExecutable(local.mode) === isExecutable(remote.mode)) return mode;
  if (wasExecutable !== undefined) return withExecutable(mode, !wasExecutable);
  return withExecutable(mode, way === 'two-way' || isExecutable((way === 'push' ? local : remote).mode));
}

/** The new permissions of each side that needs any, for two entries of one kind. */
export function modeChanges(
  held: Record<SyncSide, Moded>,
  base: Agreed | undefined,
  way: SyncMode,
): Partial<Record<SyncSide, number>> {
  const known = base?.kind === 'link' || base?.kind !== held.local.kind ? undefined : base;
  const modes = known?.modes;
  const isChanged = (side: SyncSide): boolean => held[side].mode !== modes?.[side];
  // Two checkouts made under different umasks are not worth a change to every file.
  if (!modes && ((held.local.mode ^ held.remote.mode) & ~SHARED_WRITE) === 0) return {};
  const wasExecutable = modes ? isExecutable(modes.local) : known?.kind === 'file' ? known.exec : undefined;
  let wanted = isChanged('local') ? held.local.mode : held.remote.mode;
  if (isChanged('local') && isChanged('remote')) wanted = merged(held, wasExecutable, way);
  const local = limitedLocally(wanted, held.local.kind, held.local.mode);
  return {
    local: isChanged('remote') && local !== held.local.mode ? local : undefined,
    remote: isChanged('local') && wanted !== held.remote.mode ? wanted : undefined,
  };
}
