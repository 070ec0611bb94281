// One VM serves all of these, in this order: the later groups damage it.
import { afterAll, beforeAll, describe } from 'vitest';
import { fileCases } from './file-cases.ts';
import { bootGuest } from './guest-vm.ts';
import { hostileCases } from './hostile-cases.ts';
import { machineCases } from './machine-cases.ts';
import { processCases } from './process-cases.ts';

const box = {};
beforeAll(async () => {
  Object.assign(box, await bootGuest());
});
afterAll(() => box.close?.());

describe('the machine', () => machineCases(box));
describe('processes', () => processCases(box));
describe('files', () => fileCases(box));
describe('hostile workloads', () => hostileCases(box));
