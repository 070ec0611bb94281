import { existsSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join, posix } from 'node:path';
import { type Choice, type FolderRules, IGNORE_FILE, parseDockerignore } from '../../shared/templates/dockerignore.ts';
import { Effort } from '../../shared/templates/glob.ts';
import { Refusal } from '../../shared/templates/refusal.ts';
import { decodeText } from '../../shared/text.ts';
import { TorporError } from '../errors.ts';
import { packFolder } from './pack.ts';
import { TransferCounter } from './transfer-counter.ts';

/**
 * Decides which paths of a depth-first walk to pack. The `.dockerignore` itself is always sent, since the server
 * applies it too.
 */
function chooser(text: string): (path: string) => Choice {
  // The limit on matching effort protects a server from its users, and is not needed on their own machine.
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
    yield* packFolder(
      folder,
      new TransferCounter(),
      chooser(existsSync(rules) ? decodeText(await readFile(rules)) : ''),
    );
  } catch (error) {
    throw error instanceof Refusal ? new TorporError('invalid_request', `${rules}: ${error.message}.`) : error;
  }
}
