import { afterAll, beforeAll, describe } from 'vitest';
import { startStack } from '../support/stack.ts';
import { previewCases } from './preview-cases.ts';
import { revocationCases } from './revocation-cases.ts';
import { createBySdk, startDevServer } from './support.ts';
import { tokenCases } from './token-cases.ts';
import { tunnelCases } from './tunnel-cases.ts';

// One guest with one server serves them all.
const rig = {};

beforeAll(async () => {
  rig.stack = await startStack();
  rig.box = await createBySdk(rig.stack, { ingress_enabled: true });
  await startDevServer(rig.box);
});
afterAll(async () => {
  await rig.stack?.destroyAll();
  await rig.stack?.remove();
});

describe('previews', () => previewCases(rig));
describe('tunnels, shells and SSH keys', () => tunnelCases(rig));
describe('sandbox tokens', () => tokenCases(rig));
describe('taking access away', () => revocationCases(rig));
