import { invalid } from '../errors.ts';

const COMPLAINT_MAX_CHARS = 600;

/** A fault in a Dockerfile or a context, found by code that does not know where it is. The message is a clause. */
export class Refusal extends Error {
  constructor(complaint: string) {
    super(complaint.length > COMPLAINT_MAX_CHARS ? `${complaint.slice(0, COMPLAINT_MAX_CHARS)}…` : complaint);
  }
}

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
