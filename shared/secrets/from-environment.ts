import { TorporError } from '../errors.ts';
import { keyFileSecrets } from './key-file.ts';
import { kmsSecrets } from './kms.ts';
import type { Secrets } from './secrets.ts';

async function refuse(): Promise<never> {
  const why = 'its operator has set neither TORPOR_KMS_KEY_ID nor TORPOR_SECRETS_KEY_FILE';
  throw new TorporError('conflict', `This deployment cannot keep secrets: ${why}.`);
}

/** A key file is read at once, so that a process may give up root afterwards. */
export function secretsFromEnvironment(): Secrets {
  const { TORPOR_KMS_KEY_ID: keyId, TORPOR_SECRETS_KEY_FILE: keyFile } = process.env;
  if (keyId) return kmsSecrets(keyId);
  return keyFile ? keyFileSecrets(keyFile) : { seal: refuse, open: refuse };
}
