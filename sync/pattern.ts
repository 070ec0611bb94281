// One line of a `.gitignore`. A sandbox can write these, and a regular expression made from `*a*a*a*a*a*a*a*a*b` would
// stall the client for good. This matcher's time is at most the pattern's length times the path's.

const ANY_RUN = Symbol('any run');
type Tests<Item> = (typeof ANY_RUN | ((item: Item) => boolean))[];

const CLASSES = new Map(
  Object.entries({
    alnum: /[a-z\d]/i,
    alpha: /[a-z]/i,
    blank: /[ \t]/,
    cntrl: /[^ -~\x80-\xff]/,
    digit: /\d/,
    graph: /[!-~]/,
    lower: /[a-z]/,
    print: /[ -~]/,
    punct: /[!-/:-@[-`{-~]/,
    space: /[ \t\n\r]/,
    upper: /[A-Z]/,
    xdigit: /[a-f\d]/i,
  }),
);

export interface Pattern {
  /** The line as it was written, without the spaces at its end that do not count. */
  text: string;
  negated: boolean;
  foldersOnly: boolean;
  /** `names` lead from the pattern's folder to the entry, and come from `bytesOf`. */
  matches(names: string[]): boolean;
  /** Whether the pattern spells out a way through this entry to something below it, as `a/b` does for `a`. */
  leadsThrough(names: string[]): boolean;
}

/** Git compares bytes. */
export function bytesOf(text: string): string {
  return /[^ -~]/.test(text) ? Buffer.from(text).toString('latin1') : text;
}

/** A later run can take whatever an earlier one could, so only the last is ever tried again. */
function matchAll<Item>(tests: Tests<Item>, items: ArrayLike<Item>): boolean {
  let [next, afterRun, runEnd] = [0, -1, 0];
  for (let at = 0; at < items.length; ) {
    const test = tests[next];
    if (test === ANY_RUN) {
      afterRun = ++next;
      runEnd = at;
    } else if (test?.(items[at] as Item)) {
      next++;
      at++;
    } else if (afterRun < 0) {
      return false;
    } else {
      next = afterRun;
      at = ++runEnd;
    }
  }
  while (tests[next] === ANY_RUN) next++;
  return next === tests.length;
}

/** The set whose `[` is just before `from`, and the place of its `]`. */
function parseSet(text: string, from: number): [test: (char: string) => boolean, end: number] | undefined {
  const negated = text[from] === '!' || text[from] === '^';
  const members: ((char: string) => boolean)[] = [];
  let at = from + Number(negated);
  const literal = (): string => text[text[at] === '\\' ? ++at : at] ?? '';
  for (; text[at] !== ']' || members.length === 0; at++) {
    if (at >= text.length) return undefined;
    const [whole, name = ''] = /^\[:([^\]]*):\]/.exec(text.slice(at, at + 16)) ?? [];
    if (whole) {
      const known = CLASSES.get(name);
      if (!known) return undefined;
      members.push((char) => known.test(char));
      at += whole.length - 1;
      continue;
    }
    const low = literal();
    const isRange = text[at + 1] === '-' && text[at + 2] !== ']';
    if (isRange) at += 2;
    const high = isRange ? literal() : low;
    members.push((char) => char === low || (char > low && char <= high));
  }
  return [(char) => members.some((member) => member(char)) !== negated, at];
}

/** As in Git, a malformed name matches nothing. */
function parseName(text: string): (name: string) => boolean {
  if (!/[*?[\\]/.test(text)) return (name) => name === text;
  const ending = /^\*([^*?[\\]*)$/.exec(text)?.[1];
  if (ending !== undefined) return (name) => name.endsWith(ending);
  const tests: Tests<string> = [];
  for (let at = 0; at < text.length; at++) {
    if (text[at] === '*') tests.push(ANY_RUN);
    else if (text[at] === '?') tests.push(() => true);
    else if (text[at] === '[') {
      const set = parseSet(text, at + 1);
      if (!set) return () => false;
      tests.push(set[0]);
      at = set[1];
    } else {
      const literal = text[text[at] === '\\' ? ++at : at];
      tests.push((char) => char === literal);
    }
  }
  return (name) => matchAll(tests, name);
}

function withoutTrailingSpaces(line: string): string {
  let end = 0;
  for (let at = 0; at < line.length; at++) {
    if (line[at] === '\\') end = ++at + 1;
    else if (line[at] !== ' ') end = at + 1;
  }
  return line.slice(0, end);
}

function leadsThrough(tests: Tests<string>, names: string[]): boolean {
  // A pattern without repeated runs needs at most two tests for each name.
  const longest = Math.min(tests.length - 1, 2 * names.length + 1);
  for (let length = tests[0] === ANY_RUN ? 2 : 1; length <= longest; length++) {
    if (matchAll(tests.slice(0, length), names)) return true;
  }
  return false;
}

/** Gives nothing for a comment or an empty line. */
export function parsePattern(line: string): Pattern | undefined {
  const negated = line.startsWith('!');
  const text = withoutTrailingSpaces(line);
  const body = bytesOf(text).slice(Number(negated));
  if (body === '' || line.startsWith('#')) return undefined;
  const foldersOnly = body.endsWith('/');
  const parts = (foldersOnly ? body.slice(0, -1) : body).split('/');
  if (parts.length === 1) {
    const test = parseName(parts[0] as string);
    const matches = (names: string[]): boolean => test(names[names.length - 1] as string);
    return { text, negated, foldersOnly, matches, leadsThrough: () => false };
  }
  if (parts[0] === '') parts.shift();
  const tests: Tests<string> = parts
    .map((part) => (/^\*{2,}$/.test(part) ? ANY_RUN : parseName(part)))
    .filter((test, index, all) => test !== ANY_RUN || all[index - 1] !== ANY_RUN);
  // `folder/**` is what lies inside, and not the folder.
  if (tests.at(-1) === ANY_RUN) tests.push(() => true);
  return {
    text,
    negated,
    foldersOnly,
    matches: (names) => matchAll(tests, names),
    leadsThrough: (names) => leadsThrough(tests, names),
  };
}
