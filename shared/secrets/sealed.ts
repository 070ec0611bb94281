import { createCipheriv, createDecipheriv, randomBytes } from 'node:crypto';
import { TorporError } from '../errors.ts';

const CIPHER = 'aes-256-gcm';
export const KEY_BYTES = 32;
const [NONCE_BYTES, TAG_BYTES] = [12, 16];

export function sealedText(format: string, bytes: Uint8Array): string {
  return `${format}.${Buffer.from(bytes).toString('base64url')}`;
}

export function sealedBytes(format: string, sealed: string): Buffer {
  if (!sealed.startsWith(`${format}.`)) throw wrongKey();
  return Buffer.from(sealed.slice(format.length + 1), 'base64url');
}

export function wrongKey(cause?: unknown): TorporError {
  const message = "A stored secret cannot be decrypted with this deployment's key. Give the secret again.";
  return new TorporError('conflict', message, {}, { cause });
}

/** Gives the nonce, the ciphertext and the tag, in that order. `context` is authenticated and not stored. */
export function encrypt(key: Buffer, context: Buffer, text: string): Buffer {
  const nonce = randomBytes(NONCE_BYTES);
  const cipher = createCipheriv(CIPHER, key, nonce).setAAD(context);
  return Buffer.concat([nonce, cipher.update(text), cipher.final(), cipher.getAuthTag()]);
}

export function decrypt(key: Buffer, context: Buffer, bytes: Uint8Array): string {
  const decipher = createDecipheriv(CIPHER, key, bytes.subarray(0, NONCE_BYTES), { authTagLength: TAG_BYTES });
  decipher.setAAD(context).setAuthTag(bytes.subarray(-TAG_BYTES));
  return Buffer.concat([decipher.update(bytes.subarray(NONCE_BYTES, -TAG_BYTES)), decipher.final()]).toString();
}
