import { mkdtempSync, rmSync, utimesSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { parseBasesChoice, sizeName, sizesToPrepare, UsedSizes } from '../../host-agent/bases/ahead.ts';

test.for([
  ['none', 8192, []],
  ['used', 8192, ['1-1024', '2-4096']],
  ['used', 512, []],
  ['all', 4096, ['1-1024', '2-4096', '1-256', '1-512', '1-2048', '2-2048', '4-4096']],
  ['s-2vcpu-2gb, s-0.5vcpu-1gb,s-1vcpu-1gb,s-8vcpu-16gb', 8192, ['2-2048', '1-1024']],
])('%s on a host of %d MiB', async ([text, memoryMib, expected]) => {
  const dataDir = mkdtempSync(join(tmpdir(), 'torpor-sizes-'));
  onTestFinished(() => rmSync(dataDir, { recursive: true }));
  for (const vcpu of [2, 4]) await new UsedSizes(dataDir).note({ vcpu, memMib: 4096 });
  utimesSync(join(dataDir, 'used-sizes', '4-4096'), 0, 0);
  const sizes = await sizesToPrepare(parseBasesChoice(text), memoryMib, new UsedSizes(dataDir));
  expect(sizes.map(sizeName)).toEqual(expected);
});

test('a shape that does not exist is refused by name', () => {
  expect(() => parseBasesChoice('s-1vcpu-1gb,huge')).toThrow('"huge" is no shape');
});
