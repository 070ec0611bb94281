import { defineConfig } from 'vitest/config';
import { MINUTE_MS } from '../../shared/units.ts';
import { common } from '../../vitest.config.ts';

export default defineConfig({
  test: {
    ...common,
    // Not `*.test.ts`, so that `npm test` never picks it up.
    include: ['test/infra/*.suite.ts'],
    reporters: ['verbose'],
    testTimeout: 30 * MINUTE_MS,
    hookTimeout: 30 * MINUTE_MS,
  },
});
