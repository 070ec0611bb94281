// What template builds and trigger runs have in common: long jobs that are retried, and handed from worker to worker.
import { hasCode, TorporError } from '../../shared/errors.ts';
import { MINUTE_MS, SECOND_MS } from '../../shared/units.ts';

/** Lambda ends a call after 15 minutes. */
export const HAND_OVER_AFTER_MS = 14 * MINUTE_MS;
/** With the waits between them, about three minutes of errors in a row. */
export const TROUBLES_MAX = 12;
export const RETRY_MAX_MS = 30 * SECOND_MS;

/** Waiting for capacity or quota does not count as an error. */
export const lacksRoom = (error: unknown): boolean => hasCode(error, 'no_capacity', 'too_many_requests');

/** What the user may be told about an error. */
export const causeOf = (error: unknown): string =>
  error instanceof TorporError ? error.message : "The worker's log has the cause.";
