import { defineConfig } from 'vitest/config';
import { scaled } from '../../shared/timeouts.ts';
import { common } from '../../vitest.config.ts';

export default defineConfig({
  test: {
    ...common,
    // Not `*.test.ts`, so that `npm test` never picks them up.
    include: ['test/firecracker/*.suite.ts'],
    maxWorkers: 1,
    reporters: ['verbose'],
    testTimeout: scaled(common.testTimeout),
    hookTimeout: scaled(common.hookTimeout),
  },
});
