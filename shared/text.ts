import { legacyHookDecode } from '@exodus/bytes/encoding-lite.js';

/** A user's file as text, by the WHATWG rules: UTF-8, or UTF-16 if a byte order mark says so. The mark is dropped. */
export function decodeText(bytes: Uint8Array): string {
  return legacyHookDecode(bytes);
}
