import { afterEach, expect, test, vi } from 'vitest';

afterEach(() => vi.unstubAllEnvs());

test.each(['6', '30', '600'])('the API starts with a lease of %s s', async (seconds) => {
  vi.resetModules();
  vi.stubEnv('TORPOR_LEASE_SECONDS', seconds);
  // Loading it checks how the limits relate.
  await import('../../functions/api/http/idempotency/leased-attempt.ts');
  expect((await import('../../shared/limits.ts')).LEASE_TTL_MS).toBe(seconds * 1000);
});
