// A shell moves the cursor by its own count of each character's columns, which is glibc's `wcwidth`. If the screen
// counts otherwise, the line that is shown is not the line that runs. xterm's own tables are from Unicode 6, and its
// add-ons either stop at Unicode 11 or join emoji into clusters, which readline does not.
import type { IUnicodeVersionProvider } from '@xterm/xterm';
import { eastAsianWidth } from 'get-east-asian-width';

/** Marks, format characters, and the Hangul vowels and finals that join a syllable. */
const TAKES_NO_COLUMN = /[\p{Cc}\p{Mn}\p{Me}\p{Cf}\u1160-\u11ff\u3164\ud7b0-\ud7ff\uffa0]/u;
/** Format characters that are drawn: the soft hyphen, signs before a number, and annotation and hieroglyph controls. */
const IS_DRAWN = /[\xad\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\ufff9-\ufffb\u{110bd}\u{110cd}\u{13430}-\u{1343f}]/u;
/** Unicode leaves the width of these circled numbers open. */
const IS_WIDE = /[\u3248-\u324f]/;

export function columnsOf(codePoint: number): 0 | 1 | 2 {
  if (codePoint >= 0x20 && codePoint < 0x7f) return 1;
  const character = String.fromCodePoint(codePoint);
  if (TAKES_NO_COLUMN.test(character)) return IS_DRAWN.test(character) ? 1 : 0;
  return IS_WIDE.test(character) ? 2 : eastAsianWidth(codePoint);
}

export const GUEST_WIDTHS: IUnicodeVersionProvider = {
  version: 'glibc',
  wcwidth: columnsOf,
  // In both the argument and the result, bit 0 says that a character joins the cell before it, and the next two bits
  // are its cell's width.
  charProperties(codePoint, preceding) {
    const columns = columnsOf(codePoint);
    const precedingColumns = (preceding >> 1) & 3;
    return columns === 0 && precedingColumns > 0 ? (precedingColumns << 1) | 1 : columns << 1;
  },
};
