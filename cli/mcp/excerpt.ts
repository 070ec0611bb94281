// Shortens text so that it fits in a model's context.
import { stripVTControlCharacters } from 'node:util';

const whole = (text: string): string => text.replace(/^\p{Surrogate}|\p{Surrogate}$/gu, '');

/** As a terminal would leave it: no colours, and only the last state of a line that redraws itself. */
function plain(text: string): string {
  return stripVTControlCharacters(text)
    .split('\n')
    .map((line) => line.split('\r').findLast(Boolean) ?? '')
    .join('\n')
    .replace(/[^\P{Cc}\n\t]/gu, '\uFFFD');
}

/** The start and the end of a stream of any length. Failures are mostly explained at the end, which gets more. */
export class Excerpt {
  readonly #headChars: number;
  readonly #tailChars: number;
  #head = '';
  #tail = '';
  #chars = 0;

  constructor(maxChars: number) {
    this.#headChars = Math.floor(maxChars / 3);
    this.#tailChars = maxChars - this.#headChars;
  }

  add(text: string): void {
    const room = this.#headChars - this.#head.length;
    this.#head += text.slice(0, room);
    this.#tail = (this.#tail + text.slice(room)).slice(-this.#tailChars);
    this.#chars += text.length;
  }

  toString(): string {
    if (this.#chars === this.#head.length + this.#tail.length) return plain(this.#head + this.#tail);
    const [head, tail] = [whole(this.#head), whole(this.#tail)];
    const omitted = this.#chars - head.length - tail.length;
    return `${plain(head)}\n[${omitted} characters left out. Redirect the output to a file to search it.]\n${plain(tail)}`;
  }
}

export function excerptOf(text: string, maxChars: number): string {
  const excerpt = new Excerpt(maxChars);
  excerpt.add(text);
  return String(excerpt);
}

/** Whole lines from `firstLine`, exactly as they are, and where to go on. It reads no further than it must. */
export async function linesOf(file: AsyncIterable<Uint8Array>, firstLine: number, maxChars: number): Promise<string> {
  const decoder = new TextDecoder();
  let line = 1;
  let text = '';
  for await (let bytes of file) {
    for (let end = 0; line < firstLine && end !== -1; ) {
      end = bytes.indexOf(0x0a);
      bytes = bytes.subarray(end === -1 ? bytes.length : end + 1);
      if (end !== -1) line++;
    }
    text += decoder.decode(bytes, { stream: true });
    if (text.length > maxChars) break;
  }
  text += decoder.decode();

  if (text.includes('\0'))
    throw new Error('The file is not UTF-8 text. Look at it with a command, such as od or iconv.');
  if (text === '') return firstLine === 1 ? '[The file is empty.]' : `[The file ends before line ${firstLine}.]`;
  if (text.length <= maxChars) return text;
  const lines = text.slice(0, text.lastIndexOf('\n', maxChars - 1) + 1);
  if (lines) return `${lines}[There is more: go on with first_line ${firstLine + lines.split('\n').length - 1}.]`;
  return `${whole(text.slice(0, maxChars))}\n[Line ${firstLine} is cut here. Go on with first_line ${firstLine + 1}.]`;
}
