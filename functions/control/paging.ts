import type { Page, PageQuery } from '../../shared/wire/common.ts';

/** A list of runs or deliveries reads this many, newest first. Its `before` reaches the older ones. */
export const LISTED_MAX = 1000;

/** One page of `items`, with the count of them all. Only the page is kept in memory. */
export async function paged<T, View>(
  items: AsyncIterable<T> | Iterable<T>,
  { limit, offset }: PageQuery,
  view: (item: T) => View,
  accept: (item: T) => boolean = () => true,
): Promise<Page<View>> {
  const data: View[] = [];
  let total = 0;
  for await (const item of items) {
    if (accept(item) && total++ >= offset && data.length < limit) data.push(view(item));
  }
  return { data, pagination: { total, limit, offset, count: data.length } };
}

/** The same, but it reads only one item past the page. If there is one, `count` gives the total. */
export async function pagedWithTotal<T, View>(
  items: AsyncIterable<T>,
  query: PageQuery,
  view: (item: T) => View,
  accept: (item: T) => boolean,
  count: () => Promise<number>,
): Promise<Page<View>> {
  const enough = query.offset + query.limit + 1;
  async function* first(): AsyncGenerator<T> {
    let found = 0;
    for await (const item of items) {
      if (!accept(item)) continue;
      yield item;
      if (++found === enough) return;
    }
  }
  const page = await paged(first(), query, view);
  // Clients stop at the total, so it is never below what was seen.
  if (page.pagination.total === enough) page.pagination.total = Math.max(enough, await count());
  return page;
}
