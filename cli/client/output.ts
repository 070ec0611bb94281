// Everything that a command prints as its result passes through here, and so is made safe for a terminal.
import { columnsOf } from '../../shared/columns.ts';
import { printable, say } from '../terminal.ts';

export interface JsonFlag {
  json?: boolean;
}

type Cell = string | number | boolean | null | undefined;
export type Columns<T> = Record<string, (item: T) => Cell>;

const GAP = '  ';
const CELL_MAX_CHARS = 120;

export function print(...lines: string[]): void {
  process.stdout.write(lines.map((line) => `${printable(line)}\n`).join(''));
}

/** One line of JSON with `--json`, and else the lines for people. */
export function show({ json }: JsonFlag, value: unknown, lines: string | string[]): void {
  for (const line of json ? [JSON.stringify(value)] : [lines].flat()) print(line);
}

function cellText(cell: Cell, maxChars: number): string {
  const characters = [...printable(`${cell ?? ''}`)];
  return (characters.length > maxChars ? `${characters.slice(0, maxChars - 1).join('')}…` : characters.join('')) || '-';
}

function widthOf(text: string): number {
  return [...text].reduce((sum, character) => sum + columnsOf(character.codePointAt(0) as number), 0);
}

export function aligned(rows: Cell[][], maxChars: number = CELL_MAX_CHARS): string[] {
  const texts = rows.map((row) => row.map((cell) => cellText(cell, maxChars)));
  const widths: number[] = [];
  for (const row of texts)
    for (const [at, text] of row.entries()) widths[at] = Math.max(widths[at] ?? 0, widthOf(text));
  return texts.map((row) =>
    row
      .map((text, at) => (at < row.length - 1 ? text + ' '.repeat((widths[at] ?? 0) - widthOf(text)) : text))
      .join(GAP),
  );
}

export function table<T>(items: readonly T[], columns: Columns<T>): string[] {
  return aligned([Object.keys(columns), ...items.map((item) => Object.values(columns).map((cell) => cell(item)))]);
}

/** Prints a table. If it is empty, a terminal gets the hint `ifEmpty` and a pipe gets nothing. */
export function showTable<T>(flags: JsonFlag, items: readonly T[], columns: Columns<T>, ifEmpty: string): void {
  show(flags, items, items.length > 0 ? table(items, columns) : []);
  if (items.length === 0) printHint(flags, ifEmpty);
}

/** An object's fields, one a line. */
export function showFields(flags: JsonFlag, value: object): void {
  const fields = Object.entries(value).filter(([, field]) => field !== undefined);
  const rows = fields.map(([name, field]) => [name, typeof field === 'object' ? JSON.stringify(field) : field]);
  show(flags, value, aligned(rows, Number.POSITIVE_INFINITY));
}

/** Prints a hint on stderr, but only for a person at a terminal. */
export function printHint({ json }: JsonFlag, sentence: string): void {
  if (process.stderr.isTTY && !json) say(sentence);
}

export function pairsText(pairs: Record<string, string> | undefined): string {
  return Object.entries(pairs ?? {})
    .map(([key, value]) => `${key}=${value}`)
    .join(' ');
}
