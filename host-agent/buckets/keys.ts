import { unescape as percentDecode } from 'node:querystring';

export const KEY_MAX_BYTES = 1024;
/** Some stores keep objects as files, take either slash for a separator, or trim each name. */
const DOT_SEGMENT = /(^|[/\\])\s*\.\.?\s*([/\\]|$)/;

export const TOO_LONG = `is longer than ${KEY_MAX_BYTES} bytes`;

/**
 * Why `name` may not follow `prefix` in a key, or `undefined` if it may. A name that passes stays below the prefix on
 * any store.
 */
export function keyProblem(prefix: string, name: string): string | undefined {
  if (Buffer.byteLength(prefix + name) > KEY_MAX_BYTES) return TOO_LONG;
  if (/[\0\p{Surrogate}]/u.test(name)) return 'has a NUL character, or is not Unicode';
  if (/(^|\/)\//.test(name)) return 'has an empty folder name';
  // The second is for a store, or something in front of it, that decodes once too often.
  if (DOT_SEGMENT.test(name) || DOT_SEGMENT.test(percentDecode(name))) return 'has "." or ".." as a folder name';
  return undefined;
}
