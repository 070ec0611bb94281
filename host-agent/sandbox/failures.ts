import { messageOf } from '../../shared/errors.ts';
import { LeaseLapsed } from '../lease.ts';
import { NotOwner } from './ownership.ts';

const REASON_MAX_CHARS = 1000;

/** Errors that say nothing about the sandbox: the step is simply taken again, or not at all. */
export function rethrowIfOurs(error: unknown): void {
  if (error instanceof LeaseLapsed || error instanceof NotOwner) throw error;
}

/** An error's message, cut and without its full stop, to be quoted in a sentence. */
export function clause(error: unknown): string {
  return messageOf(error).slice(0, REASON_MAX_CHARS).replace(/\.$/, '');
}

export function sentence(what: string, error: unknown): string {
  return `${what}: ${clause(error)}.`;
}
