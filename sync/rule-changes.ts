// Whether a change to the local folder could make its `.gitignore` files hide less, for any file present or future.
import { patternsIn } from './ignore-rules.ts';
import { below } from './paths.ts';
import { bytesOf, type Pattern, parsePattern } from './pattern.ts';

const SHOWN_CHARS_MAX = 80;

const shown = ({ text }: Pattern): string => `"${text.slice(0, SHOWN_CHARS_MAX)}"`;

/** Each distinct line by its last place in the file, counted from the end. Of two that match, the lower wins. */
function placesOf(patterns: Pattern[]): Map<string, number> {
  const places = new Map<string, number>();
  for (const [place, { text }] of patterns.entries()) if (!places.has(text)) places.set(text, place);
  return places;
}

/**
 * Says how `after` could uncover a path, if it could. It cannot if every rule stays, no exception is added, and no
 * exception overtakes a rule. A new exception counts even if it undoes nothing yet, since the user may add a rule later.
 */
export function weakeningOf(before: string, after: string): string | undefined {
  const [old, next] = [patternsIn(before), patternsIn(after)];
  const [oldPlaces, places] = [placesOf(old), placesOf(next)];
  const dropped = old.findLast(({ text, negated }) => !negated && !places.has(text));
  if (dropped) return `drops the rule ${shown(dropped)}`;
  const added = next.findLast(({ text, negated }) => negated && !oldPlaces.has(text));
  if (added) return `adds the exception ${shown(added)}`;
  let weakestRule = -1;
  for (const [oldPlace, pattern] of old.entries()) {
    const place = places.get(pattern.text);
    if (place === undefined || oldPlaces.get(pattern.text) !== oldPlace) continue;
    if (!pattern.negated) weakestRule = Math.max(weakestRule, place);
    else if (place < weakestRule) return `moves the exception ${shown(pattern)} past a rule`;
  }
  return undefined;
}

/** Whether a link at `path` can lead out of `folder`. After a name, which may be another link, `..` can lead anywhere. */
function mayLeave(folder: string, path: string, target: string): boolean {
  const names = target.split('/').filter((name) => name !== '' && name !== '.');
  const climbs = names.lastIndexOf('..') + 1;
  const isPlain = names.slice(0, climbs).every((name) => name === '..');
  return target.startsWith('/') || !isPlain || climbs >= below(folder, path).split('/').length;
}

/**
 * A rule of `folder` that a link would get round. With `config/key` ignored and `config` a link to `public`, a key that
 * the user saves as `config/key` would be sent as `public/key`.
 */
export function ruleBypassedBy(path: string, target: string, folder: string, patterns: Pattern[]): string | undefined {
  const names = bytesOf(below(folder, path)).split('/');
  // The top folder's rules hold wherever in the synced folder the link leads.
  const leaves = folder !== '' && mayLeave(folder, path, target);
  const rule = patterns.find(
    (each) => !each.negated && (leaves || each.leadsThrough(names) || (each.foldersOnly && each.matches(names))),
  );
  return rule && shown(rule);
}

const folded = (text: string): string => text.normalize().toLowerCase();
const foldedPatterns = new WeakMap<Pattern, Pattern | undefined>();

function foldedPattern(pattern: Pattern): Pattern | undefined {
  if (!foldedPatterns.has(pattern)) foldedPatterns.set(pattern, parsePattern(folded(pattern.text)));
  return foldedPatterns.get(pattern);
}

/**
 * A rule of `folder` that misses a new entry only by its spelling. Where the file system takes `.ENV` for `.env`, what
 * the user saves as `.env` would go into the sandbox's `.ENV`.
 */
export function ruleMisspelledBy(path: string, folder: string, patterns: Pattern[]): string | undefined {
  const reaches = (pattern: Pattern | undefined, spelling: string): boolean => {
    const names = bytesOf(spelling).split('/');
    return pattern !== undefined && (pattern.matches(names) || pattern.leadsThrough(names));
  };
  const own = below(folder, path);
  const rule = patterns.find(
    (each) => !each.negated && !reaches(each, own) && reaches(foldedPattern(each), folded(own)),
  );
  return rule && shown(rule);
}
