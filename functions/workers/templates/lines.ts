import { stripVTControlCharacters } from 'node:util';
import type { Pairs } from '../../../shared/store/pairs.ts';
import { KIB } from '../../../shared/units.ts';

/** A longer line is broken into several. */
const LINE_MAX_BYTES = 2 * KIB;
const NEWLINE = 0x0a;
const UTF8_MAX_BYTES = 4;

const isContinuation = (byte: number = 0): boolean => (byte & 0xc0) === 0x80;

/** What a terminal would be left showing: a progress bar's last state, with no control character but the tab. */
function shown(bytes: Buffer): string {
  const last = bytes.toString().split('\r').findLast(Boolean) ?? '';
  return stripVTControlCharacters(last).replace(/(?!\t)\p{Cc}/gu, '');
}

/** Cuts a process's streams into lines. What is left over can be stored, for another worker to go on from. */
export class LineSplitter {
  readonly #partial: Map<string, Buffer>;

  constructor(stored: Pairs = []) {
    this.#partial = new Map(stored.map(([stream, base64]) => [stream, Buffer.from(base64, 'base64')]));
  }

  get stored(): Pairs {
    return [...this.#partial].map(([stream, bytes]) => [stream, bytes.toString('base64')]);
  }

  add(stream: string, data: Buffer): string[] {
    const lines: string[] = [];
    let rest = Buffer.concat([this.#partial.get(stream) ?? Buffer.alloc(0), data]);
    for (;;) {
      const newline = rest.subarray(0, LINE_MAX_BYTES + 1).indexOf(NEWLINE);
      if (newline < 0 && rest.length <= LINE_MAX_BYTES) break;
      let end = newline < 0 ? LINE_MAX_BYTES : newline;
      while (newline < 0 && end > LINE_MAX_BYTES - UTF8_MAX_BYTES && isContinuation(rest[end])) end--;
      lines.push(shown(rest.subarray(0, end)));
      rest = rest.subarray(newline < 0 ? end : end + 1);
    }
    this.#partial.set(stream, rest);
    return lines;
  }

  end(): string[] {
    const lines = [...this.#partial.values()].filter(({ length }) => length > 0).map(shown);
    this.#partial.clear();
    return lines;
  }
}
