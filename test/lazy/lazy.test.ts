import { afterAll, beforeAll, test } from 'vitest';
import { startStack } from '../support/stack.ts';
import { LAZY_STACK, lazyScenario } from './scenario.ts';

let stack;
let scenario;

beforeAll(async () => {
  stack = await startStack(LAZY_STACK);
  scenario = await lazyScenario(stack);
});
afterAll(() => stack?.remove());

test('a sandbox resumed before its bytes have arrived hashes all its files', () => scenario.resumesWhole());
test('a half-filled one is forked and paused without the rest, and loses none', () =>
  scenario.pausesAndForksHalfFilled());
test('its reads wait while the bucket is away, and then give the right bytes', () => scenario.waitsOutAnOutage());
test('a damaged pack is an I/O error that names the pack, never zeros', () => scenario.reportsDamage());
test('a deleted file is in no page of a later checkpoint, and costs it nothing', () => scenario.forgetsDeletedFiles());
