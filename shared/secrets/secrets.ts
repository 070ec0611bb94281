import { TorporError } from '../errors.ts';
import { keyFileSecrets } from './key-file.ts';
import { kmsSecrets } from './kms.ts';

/** What a secret is for. It opens under no other label, and IAM can grant one `purpose` without the rest. */
export type Label = { purpose: 'disk' | 'webhook' | 'env' | 'template' | 'trigger'; id: string };

/** Encrypts users' secrets for the table. A sealed text starts with the name and version of its format. */
export interface Secrets {
  /** Takes at most 4 KiB, as KMS does. */
  seal(secret: string, label: Label): Promise<string>;
  open(sealed: string, label: Label): Promise<string>;
}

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
