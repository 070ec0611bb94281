// All that is stored for an Idempotency-Key is hashed or sealed under keys drawn from it and the caller's credential.
// The table holds neither, so its reader learns nothing of bodies or answers, and no other credential can replay one.
import { createCipheriv, createDecipheriv, createHmac, randomBytes } from 'node:crypto';
import { deflateRawSync, inflateRawSync } from 'node:zlib';

export interface StoredAnswer {
  status: number;
  body: string;
  /** Of an upload's body. */
  bodyDigest?: string;
}

const CIPHER = 'aes-256-gcm';
const NONCE_BYTES = 12;
const TAG_BYTES = 16;

function inKeyOrder(_key: string, value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  return Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)));
}

export class RequestKeys {
  readonly #root: Buffer;

  constructor(credential: string, idempotencyKey: string) {
    this.#root = createHmac('sha256', credential).update(`torpor idempotency 1 ${idempotencyKey}`).digest();
  }

  /** 32 bytes that depend on `parts`, though not on the order of any object's keys. */
  derive(...parts: unknown[]): Buffer {
    return createHmac('sha256', this.#root).update(JSON.stringify(parts, inKeyOrder)).digest();
  }

  seal(answer: StoredAnswer): Buffer {
    const nonce = randomBytes(NONCE_BYTES);
    const cipher = createCipheriv(CIPHER, this.derive('answer'), nonce);
    const sealed = Buffer.concat([cipher.update(deflateRawSync(JSON.stringify(answer))), cipher.final()]);
    return Buffer.concat([nonce, cipher.getAuthTag(), sealed]);
  }

  open(sealed: Uint8Array): StoredAnswer {
    const decipher = createDecipheriv(CIPHER, this.derive('answer'), sealed.subarray(0, NONCE_BYTES));
    decipher.setAuthTag(sealed.subarray(NONCE_BYTES, NONCE_BYTES + TAG_BYTES));
    const packed = Buffer.concat([decipher.update(sealed.subarray(NONCE_BYTES + TAG_BYTES)), decipher.final()]);
    return JSON.parse(inflateRawSync(packed).toString());
  }
}
