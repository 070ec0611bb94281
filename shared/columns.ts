// How many of a terminal's columns a character takes, as glibc's `wcwidth` counts them.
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
