// The rules of a `.dockerignore`. The SDK applies them before it sends a folder, and the API to any archive that arrives.
import { posix } from 'node:path';
import { type Effort, Glob } from './glob.ts';

export const IGNORE_FILE = '.dockerignore';

/** Whether a path is kept, left out with all below it, or left out unless something below it is kept. */
export type Choice = 'take' | 'drop' | 'look inside';

/** The rules as they stand in one folder. Given a name, they choose, and give the rules for what is below that name. */
export type FolderRules = (name: string) => { choice: Choice; below: FolderRules };

/** A rule, less the segments that the folders above have matched. */
interface Rest {
  /** The rule's place in the file. Of those that match a path or a folder above it, the last decides. */
  rank: number;
  /** Absent when nothing is left to match. */
  segment?: Glob | '**';
  next?: Rest;
}

function parseRule(pattern: string, rank: number, effort: Effort): Rest {
  const segments = posix.join('/', pattern).split('/').filter(Boolean);
  // At the end, `**` stands for what is in a folder and not for the folder.
  if (segments.at(-1) === '**') segments.splice(-1, 1, '*');
  // Docker lets `**.log` match at any depth.
  const spelledOut = segments.flatMap((segment) => (/^\*\*./.test(segment) ? ['**', segment] : [segment]));
  return spelledOut.reduceRight<Rest>(
    (next, segment) => ({ rank, next, segment: segment === '**' ? segment : new Glob(segment, effort) }),
    { rank },
  );
}

/** The rules for the top folder. */
export function parseDockerignore(text: string, effort: Effort): FolderRules {
  const lines = text.split(/\r\n?|\n/);
  const rules = lines.map((line) => (line.startsWith('#') ? '' : line.trim())).filter(Boolean);
  const lastException = rules.findLastIndex((rule) => rule.startsWith('!'));

  const choiceOf = (rank: number): Choice => {
    if (rules[rank]?.startsWith('!') !== false) return 'take';
    return rank > lastException ? 'drop' : 'look inside';
  };
  const rulesOf = (rests: Set<Rest>, decidedBy: number): FolderRules => {
    for (const rest of rests) if (rest.segment === '**' && rest.next) rests.add(rest.next);
    return (name) => {
      effort.spend(rests.size);
      const below = new Set<Rest>();
      let rank = decidedBy;
      for (const rest of rests) {
        if (rest.segment === '**') below.add(rest);
        else if (!rest.next || !rest.segment?.matches(name)) continue;
        else if (rest.next.segment) below.add(rest.next);
        else rank = Math.max(rank, rest.rank);
      }
      return { choice: choiceOf(rank), below: rulesOf(below, rank) };
    };
  };
  return rulesOf(new Set(rules.map((rule, rank) => parseRule(rule.replace(/^!\s*/, ''), rank, effort))), -1);
}
