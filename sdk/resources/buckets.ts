import type { CreateDisk } from '../../shared/wire/disks.ts';
import { idempotentBody } from '../http/call.ts';
import { type Listing, listing } from '../http/listing.ts';
import type { BucketCredentials, BucketInfo, BucketTrust, CallOptions, Fields, MakeOptions } from '../types.ts';
import { Resource } from './resource.ts';

/** S3-compatible buckets of your own, for sandboxes to mount. The API calls them disks. Each goes by name or id. */
export class Buckets extends Resource {
  /** Tells Torpor about a bucket that exists. No sandbox ever sees its credentials. */
  register(options: Fields<typeof CreateDisk, MakeOptions>): Promise<BucketInfo> {
    return this.transport.json('POST /v1/disks', idempotentBody(options));
  }

  list({ signal }: CallOptions = {}): Listing<BucketInfo> {
    return listing(this.transport, 'GET /v1/disks', { signal });
  }

  get(ref: string, { signal }: CallOptions = {}): Promise<BucketInfo> {
    return this.transport.json('GET /v1/disks/{ref}', { params: [ref], signal });
  }

  /** Replaces its credentials, under live mounts too. */
  rotate(ref: string, credentials: BucketCredentials, { signal }: CallOptions = {}): Promise<BucketInfo> {
    return this.transport.json('PATCH /v1/disks/{ref}', { params: [ref], json: { credentials }, signal });
  }

  /** It must be attached nowhere. The bucket and its objects stay. */
  unregister(ref: string, { signal }: CallOptions = {}): Promise<void> {
    return this.transport.remove('DELETE /v1/disks/{ref}', { params: [ref], signal });
  }

  /** What an IAM role has to trust to stand in for keys. */
  trust({ signal }: CallOptions = {}): Promise<BucketTrust> {
    return this.transport.json('GET /v1/disk-trust', { signal });
  }
}
