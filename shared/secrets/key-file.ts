import { randomBytes } from 'node:crypto';
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { messageOf } from '../errors.ts';
import { decrypt, encrypt, KEY_BYTES, sealedBytes, sealedText, wrongKey } from './sealed.ts';
import type { Label, Secrets } from './secrets.ts';

const FORMAT = 'file1';

/** Makes the file unless it is there. Only one process may call this at a time. */
export function ensureKeyFile(path: string): void {
  if (existsSync(path)) return;
  writeFileSync(`${path}.new`, `v1.${randomBytes(KEY_BYTES).toString('hex')}\n`, { mode: 0o600, flush: true });
  renameSync(`${path}.new`, path);
}

function readKey(path: string): Buffer {
  try {
    const hex = /^v1\.([0-9a-f]{64})$/.exec(readFileSync(path, 'utf8').trim())?.[1];
    if (!hex) throw new Error('it must hold "v1." and 64 hex digits');
    return Buffer.from(hex, 'hex');
  } catch (cause) {
    throw new Error(`Cannot use ${path} as the key for secrets: ${messageOf(cause)}.`, { cause });
  }
}

const boundTo = ({ purpose, id }: Label): Buffer => Buffer.from(JSON.stringify([FORMAT, purpose, id]));

export function keyFileSecrets(path: string): Secrets {
  const key = readKey(path);
  return {
    seal: async (secret, label) => sealedText(FORMAT, encrypt(key, boundTo(label), secret)),
    async open(sealed, label) {
      const bytes = sealedBytes(FORMAT, sealed);
      try {
        return decrypt(key, boundTo(label), bytes);
      } catch (cause) {
        throw wrongKey(cause);
      }
    },
  };
}
