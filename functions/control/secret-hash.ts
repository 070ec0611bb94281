import { createHash, timingSafeEqual } from 'node:crypto';

export function hashOf(secret: string): string {
  return createHash('sha256').update(secret).digest('hex');
}

export function matches(secret: string, hash: string): boolean {
  return timingSafeEqual(Buffer.from(hashOf(secret)), Buffer.from(hash));
}
