import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { expect } from 'vitest';
import { openStorage } from '../../host-agent/storage/client.ts';
import { Bucket } from '../../shared/aws/bucket.ts';
import { Table } from '../../shared/aws/table.ts';
import { fetchManifest } from '../../shared/snapshots/fetch-manifest.ts';
import { packKey } from '../../shared/snapshots/keys.ts';
import { lineageOf } from '../../shared/snapshots/ref.ts';
import { getCheckpoint } from '../../shared/store/checkpoints.ts';
import { getSandbox } from '../../shared/store/sandboxes.ts';
import { MIB } from '../../shared/units.ts';
import { askKeeper, startKeeper } from '../support/keeper.ts';
import { imagesHolding } from '../support/snapshot-bytes.ts';
import { eventually, handle } from '../support/stack.ts';

/** The stack for these steps: two hosts, and a fill too slow to get far while they run. */
export const LAZY_STACK = { hosts: 2, env: { TORPOR_HOST_FILL_MIB_PER_SECOND: '1' } };

const WRITE_FILES = `
mkdir /root/files
for n in {01..16}; do dd if=/dev/urandom of=/root/files/$n bs=1M count=2 status=none; done
dd if=/dev/urandom of=/dev/shm/in-memory bs=1M count=8 status=none`;
const HASH_FILES = 'md5sum /root/files/* /dev/shm/in-memory';
/** Makes the guest read its files from the disk and not from its own cache. */
const FORGET_FILES = 'sync; echo 1 >/proc/sys/vm/drop_caches';

async function onStorage(stack, host, work) {
  const storage = await openStorage({
    dir: join(stack.dataDir, 'hosts', host, 'storage'),
    runDir: join(stack.runDir, host),
    bucket: { address: stack.address('s3'), name: stack.name },
    seedDirs: [],
  });
  return work(storage).finally(() => storage.close());
}

/** Loads a sandbox on one host and pauses it. Each step that it gives works on a fork of that, in any order. */
export async function lazyScenario(stack) {
  const bucket = new Bucket(stack.address('s3'), stack.name);
  const source = await stack.create({ host_id: 'host-1' });
  const keeper = await startKeeper(source);
  const hashes = await source.sh(`${WRITE_FILES}; ${HASH_FILES}; ${FORGET_FILES}`);
  await source.pause();

  const table = new Table(stack.address('dynamodb'), stack.name);
  const { saved } = await getSandbox(table, source.id);
  const lineage = lineageOf(saved.ref);
  const { packs, images } = await fetchManifest(bucket, saved.ref);
  const memoryPacks = new Set([...images.memory.frames()].map(({ pack }) => pack));
  const filePacks = packs.filter((pack) => lineageOf(pack) === lineage && !memoryPacks.has(pack));

  const forkOf = async (sandbox) => {
    const fork = handle(stack.api, (await sandbox.call('POST', '/fork', { start_paused: true })).id);
    await fork.reach('paused');
    return fork;
  };
  const cachedOn = (host) => onStorage(stack, host, (storage) => storage.cachedIn(lineage));
  const statsOn = (host) => onStorage(stack, host, async (storage) => storage.stats((await storage.list())[0].volume));
  const resumeOnEmpty = async (sandbox, host) => {
    await onStorage(stack, host, (storage) => storage.evict(lineage));
    expect(await cachedOn(host)).toEqual([]);
    await sandbox.resume({ host_id: host });
    return sandbox;
  };
  const expectWhole = async (sandbox) => {
    expect(await sandbox.sh(HASH_FILES)).toBe(hashes);
    expect(await askKeeper(sandbox)).toEqual(keeper);
  };

  return {
    async resumesWhole() {
      const sandbox = await resumeOnEmpty(await forkOf(source), 'host-2');
      expect((await statsOn('host-2')).missingBytes).toBeGreaterThan(0);
      await expectWhole(sandbox);
      await sandbox.destroy();
    },

    async pausesAndForksHalfFilled() {
      const sandbox = await resumeOnEmpty(await forkOf(source), 'host-2');
      const added = await sandbox.sh(`cat /root/files/01 | tee /root/added | md5sum; ${FORGET_FILES}`);
      const fork = await forkOf(sandbox);
      await sandbox.pause();
      const cached = await cachedOn('host-2');
      expect(filePacks.filter((pack) => !cached.includes(pack))).not.toEqual([]);

      for (const each of [sandbox, fork]) {
        await expectWhole(await resumeOnEmpty(each, 'host-1'));
        expect(await each.sh('md5sum </root/added')).toBe(added);
        await each.destroy();
      }
    },

    async waitsOutAnOutage() {
      const sandbox = await resumeOnEmpty(await forkOf(source), 'host-2');
      const server = stack.processes().find(({ command }) => /embedded-service\.js s3 /.test(command));
      process.kill(server.pid, 'SIGSTOP');
      let hasEnded = false;
      const hashing = sandbox.sh(HASH_FILES).finally(() => {
        hasEnded = true;
      });
      try {
        await eventually(
          async () => hasEnded || /is waiting for snapshot data/.test((await statsOn('host-2')).problem),
        );
        expect(hasEnded).toBe(false);
      } finally {
        // Its connections break, new ones are refused, and then the stack starts it again.
        process.kill(server.pid, 'SIGKILL');
      }
      expect(await hashing).toBe(hashes);
      expect((await statsOn('host-2')).problem).toBeUndefined();
      await sandbox.destroy();
    },

    async forgetsDeletedFiles() {
      const sandbox = await stack.create();
      const checkpoint = async () => {
        const { id } = await sandbox.call('POST', '/snapshots', {});
        return eventually(() => getCheckpoint(table, id).then(({ status, saved }) => status === 'ready' && saved));
      };
      const half = randomUUID();
      await sandbox.sh(`h=${half}; echo $h$h >/root/secret; head -c 48M /dev/urandom >/root/large`);
      const before = await checkpoint();
      expect(await imagesHolding(bucket, before.ref, half + half)).toContain('disk');
      expect(before.stored_bytes).toBeGreaterThan(48 * MIB);

      await sandbox.sh('rm /root/secret /root/large');
      const after = await checkpoint();
      expect(await imagesHolding(bucket, after.ref, half + half)).toEqual([]);
      expect(after.stored_bytes).toBeLessThan(8 * MIB);
      await sandbox.destroy();
    },

    async reportsDamage() {
      const pack = filePacks[0];
      const intact = await bucket.get(packKey(pack));
      const middle = intact.length >> 1;
      await bucket.put(packKey(pack), Buffer.from(intact).fill(0, middle, middle + 100));
      const sandbox = await resumeOnEmpty(await forkOf(source), 'host-2');
      const { result } = await sandbox.exec(HASH_FILES);
      await bucket.put(packKey(pack), intact);

      const unread = [...result.stderr.matchAll(/^md5sum: (\S+): Input\/output error$/gm)].map(([, name]) => name);
      expect(unread).not.toEqual([]);
      const others = hashes.split('\n').filter((line) => !unread.some((name) => line.endsWith(name)));
      expect(result.stdout.trim().split('\n')).toEqual(others);
      expect((await statsOn('host-2')).problem).toContain(pack);
      await expectWhole(sandbox);
      await sandbox.destroy();
    },
  };
}
