import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { build } from 'esbuild';
import { expect, test } from 'vitest';
import { root } from '../../scripts/sources.mjs';

const manifest = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8'));

/** The packages that an entry needs at run time, lazy imports included. */
async function packagesOf(entry) {
  const options = { absWorkingDir: root, bundle: true, write: false, metafile: true, format: 'esm', platform: 'node' };
  const { metafile } = await build({ ...options, entryPoints: [entry], packages: 'external' });
  const names = Object.values(metafile.inputs).flatMap((input) => input.imports.filter(({ external }) => external));
  const packages = names.map(({ path }) => /^(@[^/]+\/)?[^/]+/.exec(path)[0]);
  return [...new Set(packages)].filter((name) => !/^(node:|\.|<)/.test(name));
}

test('the SDK pulls in no AWS or CDK code, unlike the API', async () => {
  const isAws = (name) => /aws|smithy|cdk|constructs/.test(name);
  expect((await packagesOf('sdk/index.ts')).filter(isAws)).toEqual([]);
  expect((await packagesOf('functions/api/app.ts')).filter(isAws)).toContain('@aws-sdk/client-dynamodb');
});

test.each(['sdk/index.ts', 'infra/index.ts'])('%s needs only packages that are installed with it', async (entry) => {
  const installed = Object.keys({ ...manifest.dependencies, ...manifest.peerDependencies });
  expect(installed).toEqual(expect.arrayContaining(await packagesOf(entry)));
});
