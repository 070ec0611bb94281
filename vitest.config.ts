import { defineConfig } from 'vitest/config';
import { VmsFirst } from './test/support/vms-first.ts';

const MINUTE_MS = 60_000;

export default defineConfig({
  test: {
    // Tests run as root, and should leave no file of root's in the checkout.
    cache: false,
    include: ['test/**/*.test.ts'],
    // An emulated guest keeps one core busy, so two files at a time suit a small machine. The limits only catch hangs.
    maxWorkers: 2,
    sequence: { sequencer: VmsFirst },
    tags: [{ name: 'long', description: 'Left to `npm run test:long`, to keep `npm test` well within its limit.' }],
    testTimeout: 5 * MINUTE_MS,
    hookTimeout: 10 * MINUTE_MS,
    env: {
      AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true',
      AWS_EC2_METADATA_DISABLED: 'true',
      AWS_ACCESS_KEY_ID: 'local',
      AWS_SECRET_ACCESS_KEY: 'local',
      TORPOR_LOG_LEVEL: 'warn',
      TORPOR_EGRESS_NAMESPACE: 'none',
    },
  },
});
