import type { Folder } from './folder/folder.ts';
import type { RemoteFolder } from './remote.ts';
import type { Side } from './side.ts';

/** The two sides, each with the folder that it stands for. */
export interface Replicas {
  local: Side<Folder>;
  remote: Side<RemoteFolder>;
}
