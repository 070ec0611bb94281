import type { CallOptions, MakeOptions, NewToken, TokenInfo } from '../types.ts';
import { SandboxResource } from './api.ts';

/** A key for this sandbox alone, to hand to whatever works in it. Use it as a client's `apiKey`. */
export class Token extends SandboxResource {
  create(options: MakeOptions = {}): Promise<NewToken> {
    return this.api.json('POST /v1/sandboxes/{id}/access-token', { ...options, repeat: 'keyed' });
  }

  rotate(options: MakeOptions = {}): Promise<NewToken> {
    return this.api.json('POST /v1/sandboxes/{id}/access-token/rotate', { ...options, repeat: 'keyed' });
  }

  get({ signal }: CallOptions = {}): Promise<TokenInfo> {
    return this.api.json('GET /v1/sandboxes/{id}/access-token', { signal });
  }

  revoke({ signal }: CallOptions = {}): Promise<void> {
    return this.api.remove('DELETE /v1/sandboxes/{id}/access-token', { signal });
  }
}
