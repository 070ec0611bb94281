import { defineConfig } from 'vitest/config';
import { MINUTE_MS } from '../../shared/units.ts';
import base from '../../vitest.config.ts';

export default defineConfig({
  test: {
    ...base.test,
    // Not `*.test.ts`, so that `npm test` never picks them up.
    include: ['test/upgrade/*.suite.ts', 'test/guest/older-agent.suite.ts'],
    // The files share the release's build and its cache.
    maxWorkers: 1,
    reporters: ['verbose'],
    hookTimeout: 30 * MINUTE_MS,
    // Node loads the release's SDK as it was built, without Vite's transforms.
    server: { deps: { external: [/\/releases\//] } },
  },
});
