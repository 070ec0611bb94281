/** RFC 3339 for epoch milliseconds, or nothing for nothing. */
export function timestamp(ms: number): string;
export function timestamp(ms: number | undefined): string | undefined;
export function timestamp(ms: number | undefined): string | undefined {
  return ms === undefined ? undefined : new Date(ms).toISOString();
}
