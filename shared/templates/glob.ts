// Wildcards as Docker reads them. Users write both the patterns and the names, so matching never backtracks, and all the
// matching for one request draws on one allowance.
import { Refusal } from './refusal.ts';

/** A second or two of one core. */
const EFFORT_MAX = 100_000_000;

type Token = '*' | ((char: string) => boolean);

export class Effort {
  #left: number;

  constructor(limit: number = EFFORT_MAX) {
    this.#left = limit;
  }

  spend(amount: number): void {
    this.#left -= amount;
    if (this.#left < 0) throw new Refusal('its patterns take too long to match; use fewer or simpler ones');
  }
}

export function hasWildcard(pattern: string): boolean {
  return /[*?[]/.test(pattern);
}

function classOf(body: string): Token {
  const negated = body.startsWith('^');
  const ranges = [...body.slice(negated ? 1 : 0).matchAll(/\\?(.)(?:-\\?(.))?/gsu)];
  return (char) => ranges.some(([, low = '', high = low]) => low <= char && char <= high) !== negated;
}

export class Glob {
  readonly #tokens: Token[] = [];
  readonly #effort: Effort;
  readonly #cost: number;

  /** `*`, `?` and `\`, and with `classes` also `[a-z]` and `[^a-z]`. */
  constructor(pattern: string, effort: Effort, { classes } = { classes: true }) {
    this.#effort = effort;
    this.#cost = pattern.length + 1;
    const parts = classes ? /\[((?:\\.|[^\]\\])+)\]|\\?./gsu : /\\?./gsu;
    for (const [part, body] of pattern.matchAll(parts)) {
      if (classes && part === '[') throw new Refusal(`the pattern ${pattern} has a "[" that is not closed`);
      const literal = part.replace(/^\\(?=.)/s, '');
      if (body) this.#tokens.push(classOf(body));
      else this.#tokens.push(part === '*' ? '*' : (char) => part === '?' || char === literal);
    }
  }

  /** Where the matches that begin at `start` end, nearest first. */
  ends(text: string, start: number = 0): number[] {
    const tokens = this.#tokens;
    const ends: number[] = [];
    // Ascending places in the pattern that the text so far can have reached.
    let places: number[] = [];
    const reach = (into: number[], place: number): void => {
      if (place <= (into.at(-1) ?? -1)) return;
      into.push(place);
      while (tokens[place] === '*') into.push(++place);
    };
    reach(places, 0);
    for (let at = start; places.length > 0; ) {
      this.#effort.spend(this.#cost);
      if (places.at(-1) === tokens.length) ends.push(at);
      if (at >= text.length) break;
      const char = String.fromCodePoint(text.codePointAt(at) as number);
      at += char.length;
      const next: number[] = [];
      for (const place of places) {
        const token = tokens[place];
        if (token === '*') reach(next, place);
        else if (token?.(char)) reach(next, place + 1);
      }
      places = next;
    }
    return ends;
  }

  matches(text: string, start: number = 0): boolean {
    return this.ends(text, start).at(-1) === text.length;
  }
}
