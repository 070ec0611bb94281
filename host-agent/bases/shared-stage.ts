// Two builds of the image never give the same bytes, and each would bring base snapshots of its own. So one machine
// builds it and the others fetch it. The index is written last, so whatever it names is whole.

import { open, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { mapLimit, poll } from '../../shared/async.ts';
import type { Bucket } from '../../shared/aws/bucket.ts';
import { Lease } from '../../shared/aws/lease.ts';
import type { Key, Table } from '../../shared/aws/table.ts';
import { TorporError } from '../../shared/errors.ts';
import { newId } from '../../shared/ids.ts';
import { HOUR_MS, MIB, MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import type { Stage } from '../image/cache.ts';
import { sha256Hex } from '../image/hash.ts';
import { run } from '../system/run.ts';

const Index = z.object({ v: z.literal(1), build: z.string().regex(/^[a-z0-9]+$/), sha256: z.array(z.string()) });
type Index = z.infer<typeof Index>;

interface BuildItem extends Key {
  build: string;
  until: number;
}

export interface Sharing {
  table: Table;
  bucket: Bucket;
  progress(sentence: string): void;
  /** How long a builder that has died keeps the others waiting. @default two minutes */
  claimMs?: number;
}

/** Part of the stored format. */
const PART_BYTES = 8 * MIB;
const PARTS_AT_ONCE = 8;
const ARCHIVE = 'shared.tar.zst';
const TAR_TIMEOUT_MS = 20 * MINUTE_MS;
const WAIT_MAX_MS = HOUR_MS;
const CLAIM_MS = 2 * MINUTE_MS;

/** Where one stage's files are in the bucket, and who is making them. */
class StageInBucket {
  readonly #sharing: Sharing;
  readonly #name: string;
  readonly #files: readonly string[];
  readonly #build = newId();

  constructor(sharing: Sharing, { name, recipe, files }: Stage<string>) {
    this.#sharing = sharing;
    this.#name = `${name}-${sha256Hex(JSON.stringify(recipe)).slice(0, 16)}`;
    this.#files = files;
  }

  async index(): Promise<Index | undefined> {
    const stored = await this.#sharing.bucket.get(this.#key('index.json'));
    try {
      return stored && Index.parse(JSON.parse(stored.toString()));
    } catch {
      throw this.#damaged('index.json');
    }
  }

  /** Takes the right to build, unless another host has it. */
  async acquire(durationMs: number): Promise<Lease<BuildItem> | undefined> {
    const { table } = this.#sharing;
    const item = { pk: `IMAGE#${this.#name}`, sk: 'BUILD', build: this.#build, until: Date.now() + durationMs };
    const isTaken = await table.put(item, {
      condition: 'attribute_not_exists(#pk) OR #build = :build OR #until < :now',
      values: { ':build': this.#build, ':now': Date.now() },
    });
    return isTaken ? new Lease(table, { holder: 'build', expiresAt: 'until', durationMs }, item) : undefined;
  }

  async upload(dir: string): Promise<void> {
    const { bucket } = this.#sharing;
    await run('tar', ['--zstd', '--sparse', '-cf', ARCHIVE, ...this.#files], { cwd: dir, timeoutMs: TAR_TIMEOUT_MS });
    const archive = await open(join(dir, ARCHIVE));
    try {
      const parts = Array.from({ length: Math.ceil((await archive.stat()).size / PART_BYTES) });
      const sha256 = await mapLimit(parts, PARTS_AT_ONCE, async (_, part) => {
        const { buffer, bytesRead } = await archive.read(Buffer.alloc(PART_BYTES), 0, PART_BYTES, part * PART_BYTES);
        await bucket.put(this.#key(`${this.#build}/${part}`), buffer.subarray(0, bytesRead));
        return sha256Hex(buffer.subarray(0, bytesRead));
      });
      const index: Index = { v: 1, build: this.#build, sha256 };
      await bucket.put(this.#key('index.json'), Buffer.from(JSON.stringify(index)));
    } finally {
      await archive.close();
    }
  }

  async download({ build, sha256 }: Index, dir: string): Promise<void> {
    const archive = await open(join(dir, ARCHIVE), 'w');
    try {
      await mapLimit(sha256, PARTS_AT_ONCE, async (expected, part) => {
        const bytes = await this.#sharing.bucket.get(this.#key(`${build}/${part}`));
        if (!bytes || sha256Hex(bytes) !== expected) throw this.#damaged(`${build}/${part}`);
        await archive.write(bytes, 0, bytes.length, part * PART_BYTES);
      });
    } finally {
      await archive.close();
    }
    const options = { cwd: dir, timeoutMs: TAR_TIMEOUT_MS };
    await run('tar', ['--zstd', '--no-same-owner', '-xf', ARCHIVE, ...this.#files], options);
  }

  #key(path: string): string {
    return `images/${this.#name}/${path}`;
  }

  #damaged(path: string): TorporError {
    const remedy = `Delete ${this.#key('')} from the bucket, and the next host builds the image again.`;
    return new TorporError('snapshot_damaged', `${this.#key(path)} is missing or damaged. ${remedy}`);
  }
}

/** The same stage, with the same place in the cache, but built once for all the machines that use this bucket. */
export function sharedStage<File extends string>(stage: Stage<File>, sharing: Sharing): Stage<File> {
  const { progress, claimMs = CLAIM_MS } = sharing;
  const build = async (scratch: string): Promise<void> => {
    const inBucket = new StageInBucket(sharing, stage);
    progress('Looking for the image in the bucket, and waiting if another host is building it.');
    const found = await poll(async () => (await inBucket.index()) ?? inBucket.acquire(claimMs), {
      timeoutMs: WAIT_MAX_MS,
      intervalMs: Math.min(claimMs / 4, 2 * SECOND_MS),
    });
    if (!found) throw new TorporError('timeout', 'Another host has been building the image for an hour.');
    if (!(found instanceof Lease)) {
      progress('Fetching the image from the bucket.');
      await inBucket.download(found, scratch);
    } else {
      // Losing the lease costs a second build at worst, since each has keys of its own.
      found.keepRenewing();
      try {
        await stage.build(scratch);
        progress('Putting the image in the bucket for other hosts.');
        await inBucket.upload(scratch);
      } finally {
        found.abandon();
      }
    }
    await rm(join(scratch, ARCHIVE));
  };
  return { ...stage, build };
}
