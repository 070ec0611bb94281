import { posix } from 'node:path';
import { type Effort, Glob } from '../glob.ts';
import type { Node } from './node.ts';

export const IGNORE_FILE = '.dockerignore';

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

/** Takes out of the tree what the rules of a `.dockerignore` exclude. */
export function removeIgnored(root: Node, text: string, effort: Effort): void {
  const lines = text.replace(/^\uFEFF/, '').split(/\r\n?|\n/);
  const rules = lines.map((line) => (line.startsWith('#') ? '' : line.trim())).filter(Boolean);
  const lastException = rules.findLastIndex((rule) => rule.startsWith('!'));

  const prune = (children: Map<string, Node>, rests: Set<Rest>, decidedBy: number): void => {
    for (const rest of rests) if (rest.segment === '**' && rest.next) rests.add(rest.next);
    for (const [name, node] of children) {
      effort.spend(rests.size);
      const below = new Set<Rest>();
      let rank = decidedBy;
      for (const rest of rests) {
        if (rest.segment === '**') below.add(rest);
        else if (!rest.next || !rest.segment?.matches(name)) continue;
        else if (rest.next.segment) below.add(rest.next);
        else rank = Math.max(rank, rest.rank);
      }
      const isExcluded = rules[rank]?.startsWith('!') === false;
      const isSettled = isExcluded && rank > lastException;
      if (node.children && !isSettled) prune(node.children, below, rank);
      if (isSettled || (isExcluded && !node.children?.size)) children.delete(name);
    }
  };
  const rests = rules.map((rule, rank) => parseRule(rule.replace(/^!\s*/, ''), rank, effort));
  if (root.children && rests.length > 0) prune(root.children, new Set(rests), -1);
}
