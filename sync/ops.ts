// The writes that a plan is made of.

import type { Content, FileEntry, FolderEntry } from './protocol.ts';
import type { Agreed } from './state.ts';
import type { SyncSide } from './types.ts';

/** The time that a file has where it comes from. Unless that is kept, it only sets the order among new times. */
export interface PlannedTime {
  modifiedMs: number;
  isKept: boolean;
}

/** One write to `side`, where `old` is. A put takes `entry` from the other side, or by a rename from `from`. */
export type Put = {
  do: 'put';
  side: SyncSide;
  path: string;
  entry: Content;
  /** The permissions that it gets on `side`. */
  mode: number;
  old?: Content;
  keepAs?: string;
  from?: { path: string; old: FileEntry };
  time?: PlannedTime;
  /** The hash of the contents that the guard approved. No others may be written. */
  checkedHash?: string;
};

/** Gives a file a new time. With `agreed` that is the other side's change, and without it the sync's own doing. */
export type Touch = { do: 'touch'; side: SyncSide; path: string; old: FileEntry; time: PlannedTime; agreed?: Agreed };

export type Op =
  | Put
  | { do: 'remove'; side: SyncSide; path: string; old: Content }
  | { do: 'chmod'; side: SyncSide; path: string; old: FileEntry | FolderEntry; mode: number; agreed: Agreed }
  | Touch;
