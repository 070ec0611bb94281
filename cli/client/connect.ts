import { existsSync, realpathSync } from 'node:fs';
import { Torpor } from '../../sdk/index.ts';
import { DEFAULT_DATA_DIR } from '../defaults.ts';
import { type LocalStack, localStacks } from './local.ts';

const real = (path: string): string => (existsSync(path) ? realpathSync(path) : path);
const setting = (name: string): string | undefined => process.env[name]?.trim() || undefined;

function chosenStack(): LocalStack {
  const stacks = localStacks();
  const named = setting('TORPOR_DATA_DIR');
  const wanted = real(named ?? DEFAULT_DATA_DIR);
  const chosen = stacks.find(({ dataDir }) => dataDir === wanted) ?? (!named && stacks.length === 1 && stacks[0]);
  if (chosen) return chosen;
  if (stacks.length > 0) {
    const problem = named ? `No Torpor of yours is running in ${named}.` : 'Several Torpors are running here.';
    const folders = stacks.map(({ dataDir }) => dataDir).sort();
    throw new Error(`${problem} Set TORPOR_DATA_DIR to ${folders.join(' or ')}.`);
  }
  throw new Error(
    'No Torpor of yours is running here. Start one with `torpor up`, or set TORPOR_URL and TORPOR_API_KEY.',
  );
}

/**
 * Environment variables take precedence. A local stack supplies what they leave out, and its key is sent only to its
 * own URL.
 */
export function whereToConnect(): { url: string; apiKey: string } {
  const [url, apiKey] = [setting('TORPOR_URL'), setting('TORPOR_API_KEY')];
  if (!url) {
    const local = chosenStack();
    return { url: local.url, apiKey: apiKey ?? local.apiKey };
  }
  const key = apiKey ?? localStacks().find((stack) => stack.url === url.replace(/\/+$/, ''))?.apiKey;
  if (!key)
    throw new Error('TORPOR_URL is set and TORPOR_API_KEY is not. Set both, or neither for a local `torpor up`.');
  return { url, apiKey: key };
}

export function connect(): Torpor {
  return new Torpor(whereToConnect());
}
