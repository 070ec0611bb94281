// The parts of `upgrade.test.ts` as files of their own, so that one can be picked by name.
import { defineConfig } from 'vitest/config';
import { common } from '../../vitest.config.ts';

export default defineConfig({
  test: {
    ...common,
    include: ['test/upgrade/*.suite.ts', 'test/guest/older-agent.suite.ts'],
    maxWorkers: 1,
    reporters: ['verbose'],
  },
});
