import fc from 'fast-check';
import { expect, test } from 'vitest';
import { getHolder } from '../../functions/control/store/holders.ts';
import { collectLineage } from '../../functions/workers/collection/lineage.ts';
import { objectsOf } from '../../functions/workers/collection/objects.ts';
import { newId } from '../../shared/ids.ts';
import { ABANDONED_AFTER_MS } from '../../shared/limits.ts';
import { manifestKey, packKey } from '../../shared/snapshots/keys.ts';
import { pinsOf } from '../../shared/snapshots/pins.ts';
import { deleteCheckpoint } from '../../shared/store/checkpoints.ts';
import { checkpoint, createFrom, destroy, fork, Guest, rollBack } from './holders.ts';
import { download } from './pages.ts';
import { Scheduler } from './scheduler.ts';
import { skipTime, useStore } from './support.ts';

const SEED = Number(process.env.TORPOR_TEST_SEED ?? 1);
const RUNS = Number(process.env.TORPOR_TEST_RUNS ?? 4);
const SANDBOXES_MAX = 4;
const world = useStore();

/** How often each operation is picked, and how many requests an actor may make before another has a turn. */
const MIXES = [
  {
    weights: {
      work: 6,
      fork: 2,
      handOver: 1,
      checkpoint: 2,
      createFrom: 1,
      rollBack: 3,
      destroy: 1,
      forget: 1,
      stall: 1,
    },
    bursts: [1, 1, 2, 3, 8],
  },
  { weights: { work: 8, fork: 1, rollBack: 1, forget: 1, stall: 2, crash: 1 }, bursts: [1, 3, 8, 20] },
];
const OPERATIONS_PER_RUN = 16;

/** A race has to be won in both marks to lose anything, which chance seldom does. So some runs lie in wait. */
const AMBUSHES = ['bucket.list', 'table.query PINS', 'table.get SANDBOX', 'bucket.get', 'table.put', 'table.delete'];

const choices = fc.infiniteStream(fc.nat(1_000_000));

class Lost extends Error {}

/** One lineage under concurrent operations and collectors, beside a model of what each holder should have. */
class Run {
  /** The model: each freeze's disk by its `taken_at`, which a compaction keeps, and the freeze of each idle sandbox. */
  freezes = new Map();
  expected = new Map();
  sandboxes = new Set();
  busy = new Set();
  guests = new Map();
  checkpoints = [];
  everyHolder = new Set();
  downloads = new Map();
  collectors = [];

  constructor(mix, choices, { sabotage = (store) => store, tally = {} }) {
    Object.assign(this, { mix, sabotage, tally, random: (bound) => choices.next().value % bound });
    this.scheduler = new Scheduler(world, (what) => this.afterStep(what));
  }

  pick(options) {
    const all = [...options];
    return all[this.random(all.length || 1)];
  }

  count(what, amount = 1) {
    this.tally[what] = (this.tally[what] ?? 0) + amount;
  }

  async afterStep(what) {
    if (what.startsWith('bucket.delete')) await this.check();
  }

  /** Everything that a ready checkpoint, a sandbox or its host could read now is in the bucket and right. */
  async check() {
    const stored = new Set(await world.keys(this.lineage));
    for (const id of this.everyHolder) {
      const item = await getHolder(world.table, id);
      if (item?.status === 'destroyed') this.everyHolder.delete(id);
      if (!item || item.status === 'creating' || item.status === 'destroyed') continue;
      const guest = this.guests.get(id)?.epoch === item.owner_epoch ? this.guests.get(id) : undefined;
      const pointers = [item.saved, item.rollback?.saved].filter(Boolean);
      const needs = pointers.map(({ ref, taken_at }) => ({ ref, disk: this.freezes.get(taken_at) }));
      for (const { ref, disk } of [...needs, guest?.mapped, guest?.committed].filter((need) => need?.disk)) {
        if (!this.downloads.has(ref))
          this.downloads.set(ref, await download(world.bucket, ref).catch((error) => error));
        const found = this.downloads.get(ref);
        const keys =
          found instanceof Error ? [found.message] : [manifestKey(ref), ...found.manifest.packs.map(packKey)];
        const missing = keys.filter((key) => !stored.has(key));
        if (missing.length > 0) throw new Lost(`${id} has lost ${missing}`);
        expect(found.disk).toEqual(disk);
      }
    }
  }

  /** Runs `work` on a sandbox that nothing else is driving. It can still be forked or destroyed meanwhile. */
  async drive(id, work) {
    if (!id) return;
    this.busy.add(id);
    await work();
    this.busy.delete(id);
  }

  async adopt(store, guest, takenAt) {
    if (!guest) return;
    expect(guest.takenAt).toBe(takenAt);
    this.expected.set(guest.id, takenAt);
    this.guests.set(guest.id, guest);
    // The host of a destroyed sandbox has no claim to anything.
    await guest.load(store).catch((error) => {
      if (this.sandboxes.has(guest.id)) throw new Lost(error.message);
    });
    if (guest.disk) expect(guest.disk).toEqual(this.freezes.get(takenAt));
  }

  async save(store, guest, how) {
    const onFreeze = (takenAt) => {
      this.freezes.set(takenAt, guest.disk);
      this.expected.set(guest.id, takenAt);
    };
    await guest[how](store, { onFreeze });
    if (how === 'pause') this.guests.delete(guest.id);
    this.count(how);
  }

  get idle() {
    return [...this.sandboxes].filter((id) => !this.busy.has(id));
  }

  async bear(make) {
    const id = newId('sb');
    this.everyHolder.add(id);
    if (!(await make(id))) return undefined;
    this.expected.set(id, (await getHolder(world.table, id)).saved.taken_at);
    this.sandboxes.add(id);
    this.count('fork');
    return id;
  }

  async end(store, id) {
    this.sandboxes.delete(id);
    await destroy(store, id);
    this.count('destroy');
  }

  operations = {
    /** Resumes if need be, writes, and then pauses or takes a background checkpoint. */
    work: (store, id = this.pick(this.idle)) =>
      this.drive(id, async () => {
        const [share, how] = [this.pick([2, 5, 9]), this.pick(['pause', 'pause', 'pause', 'save'])];
        const pages = Array.from({ length: 40 }, () => this.random(10) < share);
        if (!this.guests.has(id)) await this.adopt(store, await Guest.resume(store, id), this.expected.get(id));
        if (this.guests.get(id)?.disk)
          await this.save(
            store,
            this.guests.get(id).write((page) => pages[page]),
            how,
          );
      }),
    fork: async (store, parent = this.pick(this.sandboxes)) => {
      if (this.sandboxes.size < SANDBOXES_MAX) await this.bear((id) => fork(store, parent, id));
    },
    handOver: (store, parent = this.pick(this.idle)) =>
      this.drive(parent, async () => {
        if (await this.bear((id) => fork(store, parent, id))) await this.end(store, parent);
      }),
    checkpoint: async (store) => {
      const made = await checkpoint(store, this.pick(this.sandboxes));
      if (made) this.checkpoints.push(made);
      if (made) this.everyHolder.add(made.id);
    },
    createFrom: async (store, from = this.pick(this.checkpoints)) => {
      if (from && this.sandboxes.size < SANDBOXES_MAX) await this.bear((id) => createFrom(store, from, id));
    },
    rollBack: (store, target = this.pick(this.checkpoints), id = target && this.pick(this.idle)) =>
      this.drive(id, async () => {
        if (this.guests.get(id)?.disk) await this.save(store, this.guests.get(id), 'pause');
        await this.adopt(store, await rollBack(store, id, target), target.saved.taken_at);
        this.count('rollBack');
      }),
    destroy: async (store) => {
      if (this.sandboxes.size > 1) await this.end(store, this.pick(this.sandboxes));
    },
    /** Others may still be setting out from the checkpoint. */
    forget: async (store, gone = this.pick(this.checkpoints)) => {
      if (gone) await deleteCheckpoint(store.table, gone.id);
      this.checkpoints = this.checkpoints.filter((kept) => kept !== gone);
    },
    /** The collector is slower than its lease, so a second one takes over while it carries on. */
    stall: async () => {
      await world.expireLease(this.lineage);
      this.startCollector();
    },
    crash: async () => {
      for (const collector of this.collectors) collector.crash();
      await world.expireLease(this.lineage);
    },
  };

  startCollector() {
    const collector = this.scheduler.start(async (store) => {
      const listed = await objectsOf(store.bucket, this.lineage);
      const report = await collectLineage(this.sabotage(store), this.lineage, listed, { graceMs: 0 });
      if (report.outcome === 'refused') throw new Lost(report.reason);
      if (!collector.hasCrashed) expect(report.reason ?? '').toMatch(/^$|taken over/);
      this.count('deleted', report.deleted.objects);
      this.count('compacted', report.compacted.objects);
    });
    this.collectors.push(collector);
  }

  startOperation() {
    const name = this.pick(Object.entries(this.mix.weights).flatMap(([key, weight]) => Array(weight).fill(key)));
    return this.scheduler.start((store) => this.operations[name](store));
  }

  async interleave() {
    const { scheduler, mix } = this;
    await this.operations.checkpoint(world);
    for (let left = OPERATIONS_PER_RUN; left > 0 || scheduler.actors.length > 0; ) {
      this.collectors = this.collectors.filter((collector) => scheduler.actors.includes(collector));
      if (left > 0 && this.collectors.length === 0) this.startCollector();
      if (left > 0 && scheduler.actors.length - this.collectors.length <= this.random(3)) {
        left--;
        this.startOperation();
      }
      await scheduler.advance(this.pick(scheduler.actors), this.pick(mix.bursts));
    }
  }

  /** Each time the collector comes to one kind of request, the only sandbox is forked and destroyed. */
  async ambush() {
    await this.operations.work(world);
    this.startCollector();
    for (let left = 4, isThere = false; this.scheduler.actors.length > 0; ) {
      const wasThere = isThere;
      isThere = (await this.scheduler.advance(this.collectors[0], 1))?.startsWith(this.mix.ambush);
      if (isThere && !wasThere && left-- > 0) await this.operations.handOver(world);
    }
  }

  async run() {
    const founder = (await Guest.create(world)).write();
    this.lineage = founder.lineage;
    this.sandboxes.add(founder.id);
    this.everyHolder.add(founder.id);
    await this.save(world, founder, 'pause');
    try {
      await (this.mix.ambush ? this.ambush() : this.interleave());
    } finally {
      await this.scheduler.close();
    }
    await world.expireLease(this.lineage);
    await world.collect();
    await this.check();

    for (const id of this.sandboxes) await destroy(world, id);
    for (const { id } of this.checkpoints) await deleteCheckpoint(world.table, id);
    skipTime(ABANDONED_AFTER_MS);
    await world.collect();
    expect(await world.keys(this.lineage)).toEqual([]);
    expect(await pinsOf(world.table, this.lineage)).toEqual([]);
  }
}

/** Gives the error of the first run that fails. */
async function explore(options) {
  const plans = [...AMBUSHES.map((ambush) => [{ ambush }, 1]), ...MIXES.map((mix) => [mix, RUNS])];
  for (const [mix, numRuns] of plans) {
    const property = fc.asyncProperty(choices, (stream) => new Run(mix, stream, options).run());
    const result = await fc.check(property, { seed: SEED, numRuns, endOnFailure: true, unbiased: true });
    const where = `Seed ${SEED} failed in run ${result.numRuns} of ${JSON.stringify(mix)}.`;
    if (result.failed) return new Error(where, { cause: result.errorInstance });
  }
  return undefined;
}

test('no referenced byte is ever missing or wrong, however operations and collectors interleave', async () => {
  const tally = {};
  const failure = await explore({ tally });
  if (failure) throw failure;
  for (const what of ['pause', 'save', 'fork', 'rollBack', 'destroy', 'deleted', 'compacted']) {
    expect(tally[what], what).toBeGreaterThan(0);
  }
});

/** The second of each two reads of the pins gives what the first did. All else is the real collector, marking twice. */
function readingPinsOnce({ table, bucket }) {
  const collect = table.collect.bind(table);
  let first;
  table.collect = async (query) => {
    if (!query.partition.startsWith('PINS#')) return collect(query);
    const again = first;
    first = again ? undefined : await collect(query);
    return again ?? first;
  };
  return { table, bucket };
}

test('the same test catches a collector that reads the pins only once', async () => {
  expect((await explore({ sabotage: readingPinsOnce }))?.cause).toBeInstanceOf(Lost);
});
