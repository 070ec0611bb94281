import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { ensureKeyFile, keyFileSecrets } from '../../shared/secrets/key-file.ts';

/** Secrets under a new key. */
export function newSecrets() {
  const folder = mkdtempSync(join(tmpdir(), 'torpor-key-'));
  try {
    ensureKeyFile(join(folder, 'key'));
    return keyFileSecrets(join(folder, 'key'));
  } finally {
    rmSync(folder, { recursive: true });
  }
}
