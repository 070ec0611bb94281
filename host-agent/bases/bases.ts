import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { Bucket } from '../../shared/aws/bucket.ts';
import type { Table } from '../../shared/aws/table.ts';
import { newId } from '../../shared/ids.ts';
import type { Storage } from '../../shared/protocols/storage/storage.ts';
import { Serial } from '../../shared/serial.ts';
import { HOST_HOLDER_PREFIX, pin, untilCollectorLeaves } from '../../shared/snapshots/pins.ts';
import { lineageOf, type SnapshotRef } from '../../shared/snapshots/ref.ts';
import { setHostBases } from '../../shared/store/hosts.ts';
import { cached } from '../image/cache.ts';
import { sha256Hex } from '../image/hash.ts';
import type { Size } from '../sandbox/machine.ts';
import type { Vmm } from '../vmm/driver.ts';
import { BASE_RECIPE_VERSION, buildBase } from './build.ts';
import { type SeededImage, seedFolder } from './image.ts';
import { basesFolder } from './retention.ts';
import { exportSnapshot, publishSeed } from './seed.ts';
import { holdSeed } from './seed-retention.ts';

interface BasesHost {
  id: string;
  table: Table;
  bucket: Bucket;
  vmm: Vmm;
  storage: Storage;
}

/** Keeps a result by key, and forgets a failure so that the next caller tries again. */
function memoize<T>(results: Map<string, Promise<T>>, key: string, work: () => Promise<T>): Promise<T> {
  const result = results.get(key) ?? work();
  results.set(key, result);
  result.catch(() => results.get(key) === result && results.delete(key));
  return result;
}

/** The base snapshots that new sandboxes start from. Each is built once per machine, and published once per bucket. */
export class Bases {
  readonly image: SeededImage;
  readonly #host: BasesHost;
  readonly #bases = new Map<string, Promise<SnapshotRef>>();
  readonly #held = new Set<SnapshotRef>();
  /** One write at a time, so that an older list cannot land last. */
  readonly #listWrites = new Serial();
  readonly #seedHolds = new Map<string, Promise<unknown>>();
  readonly #published = new Map<string, Promise<unknown>>();

  constructor(host: BasesHost, image: SeededImage) {
    this.#host = host;
    this.image = image;
  }

  /** The image's snapshots, which every base snapshot depends on. */
  get imageRefs(): SnapshotRef[] {
    return [this.image.root, ...Object.values(this.image.assets)];
  }

  /** Keeps shared snapshots from the collector for as long as this agent may start sandboxes from them. */
  async hold(refs: SnapshotRef[]): Promise<void> {
    const { id, table } = this.#host;
    for (const ref of refs) this.#held.add(ref);
    await this.#listWrites.run(() => setHostBases(table, id, [...this.#held]));
    await Promise.all(refs.map((ref) => pin(table, ref, `${HOST_HOLDER_PREFIX}${id}`)));
  }

  base({ vcpu, memMib }: Size): Promise<SnapshotRef> {
    return memoize(this.#bases, `${vcpu}/${memMib}`, async () => {
      const { table, bucket, vmm } = this.#host;
      const recipe = [BASE_RECIPE_VERSION, this.image, vmm.compatibilityKey, vcpu, memMib];
      const lineage = `base-${sha256Hex(JSON.stringify(recipe)).slice(0, 32)}`;
      const build = async (scratch: string): Promise<void> => {
        const refs = { draft: `${lineage}/${newId()}`, base: `${lineage}/${newId()}` } as const;
        const ref = refs.base;
        await this.hold([refs.draft, ref]);
        await buildBase(this.#host, refs, this.image, { vcpu, memMib }).finally(() => this.#held.delete(refs.draft));
        await exportSnapshot({ seedDir: seedFolder(), bucket, ref });
        await writeFile(join(scratch, 'ref'), ref);
      };
      await memoize(this.#seedHolds, lineage, () => holdSeed(seedFolder(), lineage));
      // An entry is deleted with its seed, and not by count.
      const stage = { name: 'base', recipe, files: ['ref'], keep: Number.POSITIVE_INFINITY, build };
      const { dir } = await cached(basesFolder(), stage, () => {});
      const ref = (await readFile(join(dir, 'ref'), 'utf8')) as SnapshotRef;
      await this.hold([ref]);
      await Promise.all(this.imageRefs.map((cited) => pin(table, cited, lineageOf(ref))));
      return ref;
    });
  }

  /** Makes sure that these are in the bucket. A guest may start before that, but nothing that cites them is safe. */
  async publish(refs: SnapshotRef[]): Promise<void> {
    const { table, bucket } = this.#host;
    for (const ref of refs) {
      await memoize(this.#published, ref, async () => {
        await untilCollectorLeaves(table, ref);
        await publishSeed({ seedDir: seedFolder(), bucket, ref });
      });
    }
  }
}
