// The CreateOS CLI reads an error's `data` as a map of strings. If one value is a number, a flag or a list, it shows
// none of them, and so loses the message. It sends no name of its own, only that of its HTTP library.
import type { Context } from 'hono';

const TEXT_ONLY_CLIENT = /^(go-resty|createos-cli)\//i;

/** Turns every value in an error's `data` into text, for the clients that need that. */
export async function fitErrorToClient(c: Context): Promise<void> {
  const { status, headers } = c.res;
  const isJson = headers.get('content-type')?.startsWith('application/json');
  if (status < 400 || !isJson || !TEXT_ONLY_CLIENT.test(c.req.header('user-agent') ?? '')) return;
  const body = (await c.res.json()) as { data?: Record<string, unknown> };
  const asText = (value: unknown): string => (typeof value === 'string' ? value : JSON.stringify(value));
  const data = Object.fromEntries(Object.entries(body.data ?? {}).map(([name, value]) => [name, asText(value)]));
  // The new answer takes over the headers of the old one.
  headers.delete('content-length');
  c.res = Response.json({ ...body, data }, { status });
}
