// Paths inside a synced folder: relative, with `/` between names. The folder itself is the empty path.
import { PATH_CHARS_MAX } from './protocol.ts';

export function parentOf(path: string): string {
  return path.slice(0, Math.max(0, path.lastIndexOf('/')));
}

export function nameOf(path: string): string {
  return path.slice(path.lastIndexOf('/') + 1);
}

export function childOf(folder: string, name: string): string {
  return folder ? `${folder}/${name}` : name;
}

/** The folders above a path, the nearest first and the root last. */
export function* parentsOf(path: string): Generator<string> {
  for (let at = path; at !== ''; ) {
    at = parentOf(at);
    yield at;
  }
}

/** The same path as seen from `folder`, which is above it. */
export function below(folder: string, path: string): string {
  return folder ? path.slice(folder.length + 1) : path;
}

/** Adds the folders above a path, but for the root. */
export function addParents(folders: Set<string>, path: string): void {
  for (let at = parentOf(path); at !== '' && !folders.has(at); at = parentOf(at)) folders.add(at);
}

/** Half a surrogate pair would reach the file system as another character. */
export function isText(text: string): boolean {
  return text.length <= PATH_CHARS_MAX && !/[\0\p{Surrogate}]/u.test(text);
}

/** Whether it names something below the root, in the only way that it can be named. */
export function isPath(path: string): boolean {
  return isText(path) && !/(^|\/)\.{0,2}(\/|$)/.test(path);
}

/** Whether `path` is one of `tops`, or lies below one. */
export function isWithin(path: string, tops: { has(path: string): boolean }): boolean {
  for (let at = path; !tops.has(at); at = parentOf(at)) if (at === '') return false;
  return true;
}

/** Takes out, and gives back, what is at or below `tops`. */
export function takeWithin<T>(
  map: Map<string, T>,
  tops: Set<string>,
  hasChildren: (top: string) => boolean,
): Map<string, T> {
  const taken = new Map<string, T>();
  for (const path of [...tops].some(hasChildren) ? map.keys() : tops) {
    if (!map.has(path) || !isWithin(path, tops)) continue;
    taken.set(path, map.get(path) as T);
    map.delete(path);
  }
  return taken;
}
