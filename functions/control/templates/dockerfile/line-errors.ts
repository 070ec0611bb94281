import { invalid } from '../../../../shared/errors.ts';
import { Refusal } from '../../../../shared/templates/refusal.ts';

/** Turns a `Refusal` into a 400 that names the Dockerfile's line. */
export function atLine<T>(line: number, work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw error instanceof Refusal ? invalid('dockerfile', `line ${line}: ${error.message}`, { line }) : error;
  }
}

export function refuseLine(line: number, complaint: string): never {
  return atLine(line, () => {
    throw new Refusal(complaint);
  });
}
