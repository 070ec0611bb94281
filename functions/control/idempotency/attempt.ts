// What a `resumable` handler uses to take up where an earlier attempt at the same request left off. Each works as
// well for a request without an Idempotency-Key.
import assert from 'node:assert';
import { randomBytes } from 'node:crypto';
import { decodeTime, encodeTime } from 'ulid';
import { newId } from '../../../shared/ids.ts';
import type { RequestKeys } from './keys.ts';

export interface Attempt {
  readonly keys: RequestKeys;
  readonly seed: string;
  /** An earlier attempt may have done some or all of the work. */
  readonly isRetry: boolean;
  /**
   * A handler sets it where its answer's status would mislead. After `nothing-done` the next attempt is a first one,
   * and after `unfinished` it is a retry. Neither answer is kept.
   */
  verdict?: 'nothing-done' | 'unfinished';
  /** An upload's handler sets it to the body's SHA-256, which a repeat must match. */
  bodyDigest?: string;
  reseed(): Promise<void>;
}

type Attempting = { attempt?: Attempt };

const TIME_CHARS = 10;
const INDEX_CHARS = 2;
/** With the other two, a ULID's 26. */
const DRAWN_CHARS = 14;
const DIGITS = 32;

/** An id like `newId`'s, the same in every attempt. Those of one request sort by `index`. */
export function stableId({ attempt }: Attempting, prefix?: string, index: number = 0): string {
  if (!attempt) return newId(prefix);
  assert(index < DIGITS ** INDEX_CHARS);
  const bytes = attempt.keys.derive('id', attempt.seed, prefix).subarray(0, DRAWN_CHARS);
  const drawn = [...bytes].map((byte) => encodeTime(byte % DIGITS, 1)).join('');
  const id = `${attempt.seed.slice(0, TIME_CHARS)}${drawn}${encodeTime(index, INDEX_CHARS)}`.toLowerCase();
  return prefix ? `${prefix}-${id}` : id;
}

/** 256 secret bits as base64url, the same in every attempt. */
export function stableSecret({ attempt }: Attempting): string {
  return (attempt?.keys.derive('secret', attempt.seed) ?? randomBytes(32)).toString('base64url');
}

/** What `find` finds of an earlier attempt's work. A first attempt reads nothing. */
export async function madeEarlier<T>({ attempt }: Attempting, find: () => Promise<T>): Promise<T | undefined> {
  return attempt?.isRetry ? find() : undefined;
}

/** The time in the stable ids. */
export function seededAt({ attempt }: Attempting): number {
  return attempt ? decodeTime(attempt.seed.toUpperCase()) : Date.now();
}

/** Changes the stable ids and secret for good. Call it only once all that was made under the old ones is undone. */
export async function startOver({ attempt }: Attempting): Promise<void> {
  await attempt?.reseed();
}
