// What the step cache is keyed by. A change to any of it only costs a miss.
import { createHash } from 'node:crypto';
import type { TemplateItem } from '../store/templates.ts';
import type { Selection } from './context/select.ts';
import type { Step } from './dockerfile/plan.ts';
import { withPlainSpacing } from './dockerfile/words.ts';

const KEY_VERSION = 1;

export function digestOf(value: unknown): string {
  return createHash('sha256').update(JSON.stringify(value)).digest('base64url');
}

/** Leaves out what cannot change the outcome: the step's spelling and line, and the order and times of its files. */
export function stepDigest({ action }: Step, copied?: Selection): string {
  if (action?.kind === 'run') {
    const { command, env, cwd, user } = action;
    const sortedEnv = env.map((pair) => pair.join('=')).sort();
    return digestOf(['run', typeof command === 'string' ? withPlainSpacing(command) : command, sortedEnv, cwd, user]);
  }
  if (action?.kind === 'copy') {
    const files = copied?.files.map(({ path, node }) => [path, node.type, action.mode ?? node.mode, node.content]);
    return digestOf(['copy', action.destination, action.owner, copied?.isOneFile, files]);
  }
  return digestOf(action ? ['folder', action.path, action.owner] : ['nothing']);
}

/** The key of the step that comes next. It names the very checkpoint before it, so a cached chain is a true lineage. */
export function nextStepKey({ checkpoint_id, image, shape, disk_mib }: TemplateItem, digest: string): string {
  return digestOf([KEY_VERSION, checkpoint_id ?? image, shape, disk_mib, digest]);
}
