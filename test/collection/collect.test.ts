import { describe, expect, test } from 'vitest';
import { getHolder } from '../../functions/control/store/holders.ts';
import { acquireLineage, getRecord } from '../../functions/workers/collection/record.ts';
import { collectFor } from '../../functions/workers/collection/worker.ts';
import { ABANDONED_AFTER_MS } from '../../shared/limits.ts';
import { manifestKey, packKey } from '../../shared/snapshots/keys.ts';
import { collectionKey, pin, pinsOf, untilCollectorLeaves } from '../../shared/snapshots/pins.ts';
import { deleteCheckpoint } from '../../shared/store/checkpoints.ts';
import { acquireLease, endLease, setHostBases } from '../../shared/store/hosts.ts';
import { DAY_MS, HOUR_MS } from '../../shared/units.ts';
import { checkpoint, createFrom, destroy, fork, Guest, insert, pausedSandbox, rollBack, savedDisk } from './holders.ts';
import { download, rewritten, upload } from './pages.ts';
import { skipTime, useStore } from './support.ts';

const world = useStore();
const everyPage = () => true;
const mostPages = (page) => page % 5 > 0;
const savedRef = async (id) => (await getHolder(world.table, id)).saved.ref;
const keysOf = ({ ref, manifest }) => [manifestKey(ref), ...manifest.packs.map(packKey)].sort();

function recording() {
  const requests = [];
  const store = world.stepped((what, send) => {
    requests.push(what);
    return send();
  });
  return { store, requests, writes: () => requests.filter((what) => /^\w+\.(put|update|delete)/.test(what)) };
}

describe('garbage', () => {
  test('waits out the grace period, and then goes with its pins and records', async () => {
    const { id, lineage, committed } = await pausedSandbox(world, everyPage);
    const graceMs = HOUR_MS;
    expect(await world.collect({ graceMs })).toMatchObject({ deleted: { objects: 0 }, waiting: { objects: 2 } });
    skipTime(graceMs / 2);
    expect(await world.collect({ graceMs })).toMatchObject({ deleted: { objects: 0 }, waiting: { objects: 2 } });
    skipTime(graceMs / 2);
    expect(await world.collect({ graceMs })).toMatchObject({ deleted: { objects: 2 }, waiting: { objects: 0 } });
    expect(await world.keys()).toEqual(keysOf(committed));

    await destroy(world, id);
    await world.bucket.put(`lineages/${lineage}/notes.txt`, Buffer.from('not ours'));
    await world.collect();
    expect(await world.keys()).toEqual([`lineages/${lineage}/notes.txt`]);
    expect(await pinsOf(world.table, lineage)).toEqual([]);
    expect(await world.table.collect({ partition: collectionKey(lineage).pk })).toEqual([]);
  });

  test('is predicted by a dry run, which writes nothing', async () => {
    await pausedSandbox(world, everyPage);
    const { store, writes } = recording();
    const predicted = await world.collect({ dryRun: true }, store);
    expect(writes()).toEqual([]);
    expect(predicted.deleted.objects).toBe(2);
    expect(await world.collect()).toEqual(predicted);
  });

  test('does not include an upload in flight, nor what a running guest still maps', async () => {
    const { id, committed: mapped } = await pausedSandbox(world);
    const guest = await (await Guest.resume(world, id)).load(world);
    await guest.write().save(world);
    const host = world.racing(`bucket.put lineages/${id}/manifests`, () => world.collect());
    await guest.write(mostPages).save(host);
    expect(host.raced).toBe(true);
    await world.collect();
    expect(await savedDisk(world, id)).toEqual(guest.disk);
    expect((await download(world.bucket, mapped.ref)).disk).toEqual(mapped.disk);
  });

  test('does not include what is pinned for a fork that is about to be stored, until that is abandoned', async () => {
    const { id, committed } = await pausedSandbox(world);
    await pin(world.table, committed.ref, 'sb-unborn');
    await destroy(world, id);
    await world.collect();
    expect(await world.keys()).toEqual(keysOf(committed));
    skipTime(ABANDONED_AFTER_MS);
    await world.collect();
    expect(await world.keys()).toEqual([]);
  });

  test('does not include a snapshot that is pinned again as its stale pin is being removed', async () => {
    const { id, disk } = await pausedSandbox(world);
    const target = await checkpoint(world, id);
    await (await (await Guest.resume(world, id)).load(world)).write().pause(world);
    const collector = world.racing('table.delete PINS', () => rollBack(world, id, target));
    await world.collect({}, collector);
    expect(collector.raced).toBe(true);
    await deleteCheckpoint(world.table, target.id);
    await world.collect();
    expect(await savedDisk(world, id)).toEqual(disk);
  });
});

describe('a run', () => {
  test.for([
    ['a missing manifest', ({ ref }) => world.bucket.delete([manifestKey(ref)]), /lacks its manifest/],
    [
      'a damaged manifest',
      ({ ref, manifest }) => world.bucket.put(manifestKey(ref), manifest.bytes.subarray(0, -1)),
      /checksum/,
    ],
    ['a missing pack', ({ ref }) => world.bucket.delete([packKey(`${ref}-0`)]), /lacks its pack/],
  ])('leaves alone a lineage with %s, and collects the others', async ([, damage, reason]) => {
    const [broken, sound] = [await pausedSandbox(world, everyPage), await pausedSandbox(world, everyPage)];
    await damage(broken.committed);
    const before = await world.keys(broken.lineage);
    expect((await world.collect()).lineages).toMatchObject([
      { lineage: broken.lineage, outcome: 'refused', reason: expect.stringMatching(reason) },
      { lineage: sound.lineage, outcome: 'collected' },
    ]);
    expect(await world.keys(broken.lineage)).toEqual(before);

    await destroy(world, broken.id);
    await world.collect();
    expect(await world.keys()).toEqual(keysOf(sound.committed));
  });

  test('reads no manifest of an unchanged lineage, and writes nothing', async () => {
    await pausedSandbox(world, mostPages);
    await world.collect();
    const { store, requests, writes } = recording();
    expect(await world.collect({}, store)).toMatchObject({ examined: 1, lineages: [] });
    expect([...writes(), ...requests.filter((what) => what.startsWith('bucket.get'))]).toEqual([]);
  });

  test('that is out of time is carried on by the next', async () => {
    for (let index = 10; index < 22; index++) await world.bucket.put(packKey(`sb-${index}/a-0`), Buffer.from('x'));
    await world.bucket.put(packKey('base-a/a-0'), Buffer.from('x'));
    const runs = [];
    for (let run = 0; run < 4; run++) runs.push(await collectFor(world, -1, HOUR_MS));
    expect(runs.map(({ examined, complete }) => [examined, complete])).toEqual([
      [8, false],
      [4, false],
      [1, true],
      [8, false],
    ]);
  });

  test('passes over a lineage that another collector has, until its lease runs out', async () => {
    const { lineage } = await pausedSandbox(world, everyPage);
    await acquireLineage(world.table, lineage);
    expect((await world.collect()).lineages).toMatchObject([{ outcome: 'busy', deleted: { objects: 0 } }]);
    await world.expireLease(lineage);
    expect((await world.collect()).lineages).toMatchObject([{ outcome: 'collected', deleted: { objects: 2 } }]);
  });

  test('reports a failed request, deletes nothing because of it, and gives up the lease', async () => {
    const { lineage } = await pausedSandbox(world, everyPage);
    const away = world.racing('bucket.get', () => Promise.reject(new Error('no route')));
    expect((await world.collect({}, away)).lineages).toMatchObject([{ outcome: 'failed', deleted: { objects: 0 } }]);
    expect((await getRecord(world.table, lineage)).leased_until).toBeUndefined();
  });
});

describe('compaction', () => {
  test('keeps what siblings and checkpoints share, and moves nothing before they have rested', async () => {
    const parent = await pausedSandbox(world, mostPages);
    const kept = await checkpoint(world, parent.id);
    const sibling = await (await Guest.resume(world, await fork(world, parent.id))).load(world);
    await sibling.write((page) => page === 1).pause(world);
    expect((await world.collect({ graceMs: HOUR_MS })).compacted.objects).toBe(0);

    expect((await world.collect()).compacted.objects).toBe(1);
    expect(await savedRef(parent.id)).not.toBe(parent.committed.ref);
    expect(await savedRef(kept.id)).toBe(await savedRef(parent.id));
    expect(await savedDisk(world, parent.id)).toEqual(parent.disk);
    expect(await savedDisk(world, sibling.id)).toEqual(sibling.disk);
    // The second pause's pack, the sibling's, and one copy of what is left of the first.
    expect((await world.keys()).filter((key) => key.includes('/packs/'))).toHaveLength(3);
    // From the checkpoint as it was read before the compaction.
    expect(await savedDisk(world, await createFrom(world, kept))).toEqual(parent.disk);
  });

  test('copies nothing that a running guest keeps alive anyway', async () => {
    const { id } = await pausedSandbox(world, mostPages);
    await Guest.resume(world, await fork(world, id));
    expect((await world.collect()).compacted.objects).toBe(0);
  });

  test('leaves a sandbox that is resumed meanwhile on its old snapshot', async () => {
    const { id, committed, disk } = await pausedSandbox(world, mostPages);
    const collector = world.racing('table.put SANDBOX', () => Guest.resume(world, id));
    await world.collect({}, collector);
    expect(collector.raced).toBe(true);
    expect(await savedDisk(world, id)).toEqual(disk);
    expect(await world.keys()).toEqual(keysOf(committed));
  });

  test.for(['table.put PINS', 'table.put SANDBOX'])(
    'that stalls before its %s and is overtaken does no harm',
    async (step) => {
      const { id, lineage, disk } = await pausedSandbox(world, mostPages);
      const stalled = world.racing(step, async () => {
        await world.expireLease(lineage);
        // This one deletes, but does not get as far as a swap of its own.
        await world.collect(
          {},
          world.racing('bucket.put', () => Promise.reject(new Error('stopped'))),
        );
        await world.collect(
          {},
          world.racing('bucket.put', () => Promise.reject(new Error('stopped'))),
        );
      });
      expect((await world.collect({}, stalled)).lineages).toMatchObject([{ outcome: 'busy' }]);
      expect(await savedDisk(world, id)).toEqual(disk);
      await world.collect();
      expect(await world.keys()).toEqual(keysOf(await download(world.bucket, await savedRef(id))));
    },
  );

  test('refuses to copy a damaged frame', async () => {
    const { id, committed } = await pausedSandbox(world, mostPages);
    const key = packKey(committed.manifest.packs[0]);
    await world.bucket.put(key, (await world.bucket.get(key)).fill(0, 100, 200));
    expect((await world.collect()).lineages).toMatchObject([{ outcome: 'refused' }]);
    expect(await savedRef(id)).toBe(committed.ref);
  });
});

describe('shared snapshots', () => {
  const publish = (ref) => upload(world.bucket, ref, rewritten([0]));
  const lineagesLeft = async () => {
    await world.collect();
    return [...new Set((await world.keys()).map((key) => key.split('/')[1]))];
  };

  test('last while a lineage depends on them, before and after its first sandbox', async () => {
    const [root, base] = [await publish('asset-root/a'), await publish('base-small/final')];
    await publish('base-small/draft');
    await publish('asset-old-tools/a');
    const guest = await Guest.create(world);
    await pin(world.table, base.ref, guest.lineage);
    await pin(world.table, root.ref, 'base-small');
    await world.collect();
    expect(await world.keys()).toEqual([...keysOf(root), ...keysOf(base)]);

    await guest.write().pause(world);
    const child = await fork(world, guest.id);
    await destroy(world, guest.id);
    expect(await lineagesLeft()).toEqual(['asset-root', 'base-small', guest.lineage]);
    await destroy(world, child);
    expect(await lineagesLeft()).toEqual([]);
  });

  test('last for a base that is not in the bucket yet, and lineages without objects leave no pins', async () => {
    const { id } = await insert(world);
    await pin(world.table, (await publish('asset-root/a')).ref, 'base-small');
    await pin(world.table, 'base-small/final', id);
    await pin(world.table, `${id}/abandoned`, id);
    expect(await lineagesLeft()).toEqual(['asset-root']);
    await destroy(world, id);
    expect(await lineagesLeft()).toEqual([]);
    for (const lineage of ['asset-root', 'base-small', id]) expect(await pinsOf(world.table, lineage)).toEqual([]);
  });

  test('last while a host lists them, and for a week after it died', async () => {
    await acquireLease(world.table, { id: 'host-1', total_mib: 1 }, 'lease');
    const refs = [(await publish('base-new/a')).ref, (await publish('base-old/a')).ref];
    for (const ref of refs) await pin(world.table, ref, 'host:host-1');
    await setHostBases(world.table, 'host-1', ['base-new/a']);
    expect(await lineagesLeft()).toEqual(['base-new']);
    await endLease(world.table, 'host-1', { leaseId: 'lease' });
    skipTime(6 * DAY_MS);
    expect(await lineagesLeft()).toEqual(['base-new']);
    skipTime(2 * DAY_MS);
    expect(await lineagesLeft()).toEqual([]);
  });

  test('are not taken for present by a host that pins them as they are being deleted', async () => {
    const { ref } = await publish('base-small/a');
    let found;
    let looks = 0;
    const collector = world.racing('bucket.delete', async () => {
      await pin(world.table, ref, 'host:host-1');
      // The deletion goes ahead once the host has either given up waiting, or looked at the lease twice.
      await new Promise((goAhead) => {
        const host = world.stepped((_what, send) => send().finally(() => ++looks === 2 && goAhead()));
        found = untilCollectorLeaves(host.table, ref).then(() => world.bucket.head(manifestKey(ref)).finally(goAhead));
      });
    });
    await world.collect({}, collector);
    expect(collector.raced).toBe(true);
    expect(await found).toBeUndefined();
  });

  test('get a whole new grace period after they were needed again', async () => {
    const { ref } = await publish('base-small/a');
    const graceMs = HOUR_MS;
    await world.collect({ graceMs });
    const { id } = await insert(world);
    await pin(world.table, ref, id);
    expect((await world.collect({ graceMs })).waiting.objects).toBe(0);
    skipTime(graceMs);
    await destroy(world, id);
    expect(await world.collect({ graceMs })).toMatchObject({ deleted: { objects: 0 }, waiting: { objects: 2 } });
  });
});
