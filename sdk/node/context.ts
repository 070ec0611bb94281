import { existsSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join, posix } from 'node:path';
import { type Choice, type FolderRules, IGNORE_FILE, parseDockerignore } from '../../shared/templates/dockerignore.ts';
import { Effort } from '../../shared/templates/glob.ts';
import { Refusal } from '../../shared/templates/refusal.ts';
import { TorporError } from '../errors.ts';
import { packFolder } from './pack.ts';
import { Tally } from './tally.ts';

/** Answers a depth-first walk. The rules themselves are always sent, for the server to apply too. */
function chooser(text: string): (path: string) => Choice {
  // The allowance guards a server against its users. Here they spend their own time.
  const byDepth = [parseDockerignore(text, new Effort(Number.POSITIVE_INFINITY))];
  return (path) => {
    const depth = path.split('/').length - 1;
    const { choice, below } = (byDepth[depth] as FolderRules)(posix.basename(path));
    byDepth[depth + 1] = below;
    return path === IGNORE_FILE ? 'take' : choice;
  };
}

/** A folder as the context of a template's build. */
export async function* packContext(folder: string): AsyncGenerator<Uint8Array> {
  const rules = join(folder, IGNORE_FILE);
  try {
    yield* packFolder(folder, new Tally(), chooser(existsSync(rules) ? await readFile(rules, 'utf8') : ''));
  } catch (error) {
    throw error instanceof Refusal ? new TorporError('invalid_request', `${rules}: ${error.message}.`) : error;
  }
}
