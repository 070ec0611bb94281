import { createCipheriv, createHash, randomUUID } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { open, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll } from 'vitest';
import { importFile, publishSeed } from '../../host-agent/bases/seed.ts';
import { Bucket } from '../../shared/aws/bucket.ts';
import { MIB, PAGE_BYTES } from '../../shared/units.ts';
import { VolumeStore } from '../../storage-server/volume-store.ts';
import { startService } from '../support/services.ts';

export const ROOT_BYTES = MIB;
export const PATIENCE = { timeout: 60_000, interval: 10 };

/** Incompressible bytes that depend only on the seed. */
export function noise(seed, bytes) {
  const key = createHash('sha256').update(String(seed)).digest();
  return createCipheriv('aes-256-ctr', key, Buffer.alloc(16)).update(Buffer.alloc(bytes));
}

/** Bytes like text, which are neither guessed into a working set nor left out of it. */
export function letters(seed, bytes) {
  return noise(seed, bytes).map((byte) => 0x40 | (byte & 0x3f));
}

export function sha256(bytes) {
  return createHash('sha256').update(bytes).digest('hex');
}

/** Reads from a disk or an image, into a buffer whose old content would show. */
export async function readAll(file, bytes = file.bytes ?? file.image.bytes, offset = 0) {
  const into = Buffer.alloc(bytes, 0xee);
  await file.read(offset, into);
  return into;
}

/** Does what a VMM does with a capture. `changes` are `[offset, whole pages]`, and the ranges are given back. */
export async function saveAs(capture, changes, state = 'state') {
  const memory = await open(capture.memoryPath, 'w');
  for (const [offset, data] of changes) await memory.write(data, 0, data.length, offset);
  await memory.close();
  await writeFile(capture.statePath, state);
  return changes.map(([offset, data]) => [offset, offset + data.length]);
}

export async function seal(volume, changes = [], state = undefined) {
  const capture = await volume.beginCapture();
  await volume.sealCapture(capture.id, await saveAs(capture, changes, state));
  return capture.id;
}

/** Saves a volume all the way, as a new snapshot in `lineage`. */
export async function pause(volume, lineage, changes = [], state = undefined) {
  const ref = `${lineage}/${randomUUID()}`;
  const result = await volume.upload(await seal(volume, changes, state), ref);
  await volume.commit(ref);
  return { ref, ...result };
}

/** The real client, with a log of its requests and a hook on each that may delay it, fail it or change its answer. */
export class WatchedBucket extends Bucket {
  requests = [];
  intercept = (_request, send) => send();

  #watch(request, send) {
    this.requests.push(request);
    return this.intercept(request, send);
  }

  get reads() {
    return this.requests.filter(({ method }) => method === 'get');
  }

  async get(key, signal) {
    return this.#watch({ method: 'get', key, signal }, () => super.get(key, signal));
  }

  async getRange(key, range, signal) {
    return this.#watch({ method: 'get', key, range, signal }, () => super.getRange(key, range, signal));
  }

  async put(key, body, signal) {
    return this.#watch({ method: 'put', key, bytes: body.length }, () => super.put(key, body, signal));
  }
}

/** Gives a test file a real S3 server with a published root image and assets, and in-process hosts on demand. */
export function useWorld() {
  const hosts = new Set();
  const world = {
    dir: mkdtempSync(join(tmpdir(), 'torpor-snapshots-')),
    rootImage: Buffer.concat([noise('root', ROOT_BYTES / 2), Buffer.alloc(ROOT_BYTES / 2)]),
    kernel: noise('kernel', 3 * PAGE_BYTES + 17),

    async publish(content) {
      const path = join(world.dir, randomUUID());
      await writeFile(path, content);
      const ref = await importFile({ seedDir: world.seedDir, path, sha256: sha256(content) });
      await publishSeed({ seedDir: world.seedDir, bucket: world.bucket, ref });
      return ref;
    },

    /** A host with no seeds and no background fill, unless `options` say otherwise. */
    async host(options = {}) {
      const bucket = new WatchedBucket(world.s3.address, world.bucket.name);
      const dir = options.dir ?? join(world.dir, randomUUID());
      const runDir = join(world.dir, randomUUID());
      const store = await VolumeStore.open({ seedDirs: [], fillBytesPerSecond: 0, runDir, ...options, dir, bucket });
      const host = {
        store,
        bucket,
        dir,
        boot: (volume, { diskBytes = 64 * MIB, memoryBytes = 64 * MIB } = {}) =>
          store.attach({ volume, from: world.root, diskBytes, cold: { memoryBytes, assets: world.assets } }),
        restore: (volume, from, diskBytes = 64 * MIB) => store.attach({ volume, from, diskBytes }),
        async close() {
          if (!hosts.delete(host)) return;
          await store.close();
          bucket.close();
        },
      };
      hosts.add(host);
      return host;
    },
  };
  beforeAll(async () => {
    world.s3 = await startService('s3');
    world.bucket = new Bucket(world.s3.address, 'snapshots');
    world.seedDir = join(world.dir, 'seeds');
    await world.bucket.ensure();
    world.root = await world.publish(world.rootImage);
    const [kernel, initrd, tools] = await Promise.all([world.kernel, 'initrd', 'tools'].map(world.publish));
    world.assets = { kernel, initrd, tools };
  });
  afterEach(() => Promise.all([...hosts].map((host) => host.close())));
  afterAll(async () => {
    world.bucket?.close();
    await world.s3?.stop();
    rmSync(world.dir, { recursive: true, force: true });
  });
  return world;
}
