import fc from 'fast-check';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { holdStep, offerStep, releaseStep } from '../../functions/control/store/template-steps.ts';
import { Table } from '../../shared/aws/table.ts';
import { ensureTable } from '../../shared/aws/table-schema.ts';
import { newId } from '../../shared/ids.ts';
import { checkpointKey, getCheckpoint } from '../../shared/store/checkpoints.ts';
import { startService } from '../support/services.ts';
import { scanTable } from './support.ts';

const NAME = 'steps';
let service;
let table;

beforeAll(async () => {
  service = await startService('dynamodb');
  await ensureTable(service.address, NAME);
  table = new Table(service.address, NAME);
});
afterAll(() => service.stop());

test('however builds and deletions interleave, a held step keeps its checkpoint and nothing outlives its holders', async () => {
  await fc.assert(
    fc.asyncProperty(fc.scheduler(), async (scheduler) => {
      const racing = Object.fromEntries(
        ['get', 'put', 'update', 'delete'].map((verb) => [
          verb,
          (...args) => scheduler.schedule(Promise.resolve(), verb).then(() => table[verb](...args)),
        ]),
      );
      const life = async (id) => {
        const holder = { id, account_id: 'account' };
        let held = await holdStep(racing, holder, 'step');
        if (!held) {
          const own = newId('snap');
          await racing.put(checkpointKey(own));
          held = await offerStep(racing, holder, 'step', own);
        }
        expect(await getCheckpoint(racing, held)).toBeDefined();
        await releaseStep(racing, holder, 'step');
        await releaseStep(racing, holder, 'step');
      };
      await scheduler.waitFor(Promise.all([life('a').then(() => life('d')), life('b'), life('c')]));
      expect(await scanTable(service.address, NAME)).toEqual([]);
    }),
    { seed: 4, numRuns: 25 },
  );
});
