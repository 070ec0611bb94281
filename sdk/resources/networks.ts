import { idempotentBody } from '../http/call.ts';
import { type Listing, listing } from '../http/listing.ts';
import type { CallOptions, MakeOptions, NetworkInfo } from '../types.ts';
import { Resource } from './resource.ts';

/** Private networks between sandboxes, each given by its name or id. */
export class Networks extends Resource {
  create(name: string, options: MakeOptions = {}): Promise<NetworkInfo> {
    return this.transport.json('POST /v1/networks', idempotentBody({ ...options, name }));
  }

  list({ signal }: CallOptions = {}): Listing<NetworkInfo> {
    return listing(this.transport, 'GET /v1/networks', { signal });
  }

  /** With its members. */
  get(ref: string, { signal }: CallOptions = {}): Promise<NetworkInfo> {
    return this.transport.json('GET /v1/networks/{ref}', { params: [ref], signal });
  }

  /** It must have no members. */
  delete(ref: string, { signal }: CallOptions = {}): Promise<void> {
    return this.transport.remove('DELETE /v1/networks/{ref}', { params: [ref], signal });
  }
}
