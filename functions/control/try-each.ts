import { mapLimit } from '../../shared/async.ts';

/** Like `mapLimit`, but an item that fails does not stop the others. The first failure is thrown at the end. */
export async function tryEach<T>(
  items: readonly T[],
  limit: number,
  work: (item: T) => Promise<unknown>,
): Promise<void> {
  const failures: unknown[] = [];
  await mapLimit(items, limit, (item) => work(item).catch((error: unknown) => failures.push(error)));
  if (failures.length > 0) throw failures[0];
}
