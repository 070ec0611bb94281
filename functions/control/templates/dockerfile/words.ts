// The forms that an instruction's arguments take, before any variable is expanded.
import { Refusal } from '../../../../shared/templates/refusal.ts';

/** Splits at blanks outside quotes. Quotes and escapes stay in the words. */
export function splitWords(text: string, escapeChar: string): string[] {
  const words: string[] = [];
  let word = '';
  let quote: string | undefined;
  for (let at = 0; at < text.length; at++) {
    const char = text[at] as string;
    if (!quote && (char === ' ' || char === '\t')) {
      if (word) words.push(word);
      word = '';
      continue;
    }
    word += char;
    if (char === escapeChar && quote !== "'") word += text[++at] ?? '';
    else if (char === quote) quote = undefined;
    else if (!quote && (char === '"' || char === "'")) quote = char;
  }
  return word ? [...words, word] : words;
}

/** The leading `--name=value` options, and what follows them. */
export function takeFlags(keyword: string, text: string, known: string[]): [flags: Map<string, string>, rest: string] {
  const flags = new Map<string, string>();
  let rest = text;
  while (rest.startsWith('--')) {
    const [flag = '', name = '', value] = /^--([^\s=]*)(?:=(\S*))?\s*/.exec(rest) ?? [];
    rest = rest.slice(flag.length);
    if (!name && value === undefined) break;
    if (!known.includes(name)) throw new Refusal(`${keyword} --${name} is not supported`);
    if (!value) throw new Refusal(`--${name} needs a value, as in --${name}=VALUE`);
    if (flags.has(name)) throw new Refusal(`--${name} is given twice`);
    flags.set(name, value);
  }
  return [flags, rest];
}

/** The words of the JSON form. As in Docker, text that only looks like JSON is the shell form. */
export function jsonWords(text: string): string[] | undefined {
  if (!text.startsWith('[')) return undefined;
  let words: unknown[];
  try {
    words = JSON.parse(text);
  } catch {
    return undefined;
  }
  if (!words.every((word) => typeof word === 'string')) throw new Refusal('the JSON form takes only strings');
  if (words.some((word) => /\0|\p{Surrogate}/u.test(word))) throw new Refusal('a string has a NUL or half a character');
  return words;
}

export function refuseHereDocument(text: string, escapeChar: string): void {
  if (splitWords(text, escapeChar).some((word) => /^\d*<<-?["']?[A-Za-z_][^<()]*$/.test(word))) {
    throw new Refusal('here-documents are not supported; COPY the text from the context instead');
  }
}

/** The pieces of a shell command whose extent is certain without a whole shell grammar. */
const SHELL_PIECE = new RegExp(
  [
    /[ \t]+/,
    /\\./,
    /'[^']*'/,
    /\$\{[^{}"'\\`$]*\}/,
    /"(?:[^"\\`$]|\\.|\$\{[^{}"'\\`$]*\}|\$\([^()"'\\`]*\)|\$(?![({]))*"/,
    /`[^`"'\\]*`/,
    /\$(?![{'])/,
    /[^ \t\\'"`$]+/,
  ]
    .map(({ source }) => source)
    .join('|'),
  'gsy',
);

/** The command with one space wherever the shell would ignore more, so that indenting it does not miss the cache. */
export function withPlainSpacing(command: string): string {
  return command.replace(SHELL_PIECE, (piece) => (/^[ \t]/.test(piece) ? ' ' : piece));
}
