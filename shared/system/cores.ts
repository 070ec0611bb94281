import { availableParallelism } from 'node:os';

/** Sizes a pool from the machine. */
export function perCore(each: number, least: number, most: number): number {
  return Math.min(most, Math.max(least, each * availableParallelism()));
}
