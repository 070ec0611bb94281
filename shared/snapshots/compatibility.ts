import { TorporError } from '../errors.ts';

/** `which` begins the sentence, as "No host can" does. */
export function incompatible(key: string | undefined, which: string): TorporError {
  return new TorporError(
    'incompatible_snapshot',
    `${which} restore this memory, which was saved under "${key}". ` +
      'Resume or create with {"cold": true} to boot the same disk with every file intact.',
    { compatibility_key: key },
  );
}
