import { mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { CreateKeyCommand, KMSClient } from '@aws-sdk/client-kms';
import { afterAll, afterEach, expect, test, vi } from 'vitest';
import { secretsFromEnvironment } from '../../shared/secrets/from-environment.ts';
import { ensureKeyFile } from '../../shared/secrets/key-file.ts';
import { Undo } from '../../shared/undo.ts';
import { INSTALL_TIMEOUT_MS, startMoto } from '../support/tools.ts';

const LABEL = { purpose: 'disk', id: 'one' };
const dir = mkdtempSync(join(tmpdir(), 'torpor-secrets-'));
const undo = new Undo();
undo.add(() => rmSync(dir, { recursive: true }));
afterEach(() => vi.unstubAllEnvs());
afterAll(() => undo.run());

function withKeyFile(name) {
  ensureKeyFile(join(dir, name));
  vi.stubEnv('TORPOR_SECRETS_KEY_FILE', join(dir, name));
  return secretsFromEnvironment();
}

async function withKms() {
  const { endpoint, region } = await startMoto(undo);
  const { KeyMetadata } = await new KMSClient({ endpoint, region }).send(new CreateKeyCommand({}));
  vi.stubEnv('AWS_REGION', region);
  vi.stubEnv('TORPOR_KMS_ENDPOINT', endpoint);
  vi.stubEnv('TORPOR_KMS_KEY_ID', KeyMetadata.Arn);
  return secretsFromEnvironment();
}

test.each([
  ['a key file', () => withKeyFile('key')],
  ['KMS', withKms],
])(
  'under %s a secret opens only unchanged, and under its own label',
  async (_kind, open) => {
    const secrets = await open();
    const sealed = await secrets.seal('pässword', LABEL);
    expect(await secretsFromEnvironment().open(sealed, LABEL)).toBe('pässword');
    expect(Buffer.from(sealed.split('.')[1], 'base64url').includes('ssword')).toBe(false);
    expect(await secrets.seal('pässword', LABEL)).not.toBe(sealed);
    const changed = `${sealed.slice(0, -4)}${sealed.at(-4) === 'A' ? 'B' : 'A'}${sealed.slice(-3)}`;
    const cases = [
      [sealed, { ...LABEL, id: 'other' }],
      [sealed, { ...LABEL, purpose: 'webhook' }],
      [changed, LABEL],
      [sealed.replace('1.', '2.'), LABEL],
    ];
    for (const [text, label] of cases) await expect(secrets.open(text, label)).rejects.toThrow('cannot be decrypted');
  },
  INSTALL_TIMEOUT_MS,
);

test('a key file is private and is kept, and a wrong, damaged or missing one is named', async () => {
  await expect(secretsFromEnvironment().seal('x', LABEL)).rejects.toThrow('TORPOR_SECRETS_KEY_FILE');
  const sealed = await withKeyFile('first').seal('x', LABEL);
  expect(statSync(join(dir, 'first')).mode & 0o777).toBe(0o600);
  await expect(withKeyFile('second').open(sealed, LABEL)).rejects.toThrow('cannot be decrypted');
  writeFileSync(join(dir, 'second'), readFileSync(join(dir, 'first'), 'utf8').replace('\n', '\r\n'));
  expect(await withKeyFile('second').open(sealed, LABEL)).toBe('x');
  writeFileSync(join(dir, 'second'), '');
  expect(() => withKeyFile('second')).toThrow('second as the key for secrets');
});
