// A shell moves the cursor by its own count of each character's columns, which is glibc's `wcwidth`. If the screen
// counts otherwise, the line that is shown is not the line that runs. xterm's own tables are from Unicode 6, and its
// add-ons either stop at Unicode 11 or join emoji into clusters, which readline does not.

import type { IUnicodeVersionProvider } from '@xterm/xterm';
import { columnsOf } from '../../shared/columns.ts';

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
