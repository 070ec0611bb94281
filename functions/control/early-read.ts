// A request can begin a read that it will need, so that the read runs beside the check of its key.
import type { Table } from '../../shared/aws/table.ts';
import { requestScope } from '../../shared/request.ts';
import { SECOND_MS } from '../../shared/units.ts';

/** A request that was held up for longer, as by an earlier attempt with its Idempotency-Key, reads again. */
const USABLE_MS = SECOND_MS;

export interface EarlyRead<Args extends unknown[], Result> {
  begin(table: Table, ...args: Args): void;
  /** The read that this request began with the same arguments, the first time it is asked for. Otherwise a new one. */
  take(table: Table, ...args: Args): Promise<Result>;
}

/** Mark a call at the top of a module as pure, or every bundle with that module has the read, and seems to need its grants. */
export function earlyRead<Args extends unknown[], Result>(
  read: (table: Table, ...args: Args) => Promise<Result>,
): EarlyRead<Args, Result> {
  const begun = new WeakMap<object, { args: string; at: number; reading: Promise<Result> }>();
  return {
    begin(table, ...args) {
      const scope = requestScope.getStore();
      if (!scope) return;
      const reading = read(table, ...args);
      // Whoever takes it gets the failure.
      reading.catch(() => {});
      begun.set(scope, { args: JSON.stringify(args), at: performance.now(), reading });
    },
    take(table, ...args) {
      const scope = requestScope.getStore();
      const early = scope && begun.get(scope);
      if (!scope || early?.args !== JSON.stringify(args)) return read(table, ...args);
      begun.delete(scope);
      return performance.now() - early.at < USABLE_MS ? early.reading : read(table, ...args);
    },
  };
}
