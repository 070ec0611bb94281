// The waits of a flush, on a fake clock. `vm.test.ts` has it with a real guest.
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { Buckets } from '../../host-agent/buckets/buckets.ts';
import { unfinishedWork } from '../../host-agent/buckets/flush.ts';
import { UploadTracker } from '../../host-agent/buckets/upload-tracker.ts';

/** What the proxy was given, through which a test stands in for a guest's requests. */
const proxy = vi.hoisted(() => ({}));
vi.mock('../../host-agent/buckets/proxy.ts', () => ({
  BucketProxy: class {
    constructor(rules) {
      proxy.rules = rules;
    }
    review() {}
    cutAll() {}
  },
}));
vi.mock('../../shared/system/network-namespace.ts', () => ({
  NetworkNamespace: { ofProcess: () => ({ close() {} }) },
}));
vi.mock('../../gateway/sockets.ts', () => ({ listenTcp: () => ({ close() {} }) }));

beforeEach(() => vi.useFakeTimers());
afterEach(() => vi.useRealTimers());

const PAUSE = { openFiles: false, isEnding: () => false };

const neverIdle = {
  async settleMounts(_ids, waitMs) {
    await vi.advanceTimersByTimeAsync(waitMs);
    return { idle: false, open: [] };
  },
};

function mountUploadingFor(mount_path, ms) {
  const mount = { id: mount_path, mount_path, writes: new UploadTracker() };
  if (ms) void mount.writes.watch({ call: 'put', mount, name: 'x' }, () => new Promise((done) => setTimeout(done, ms)));
  return mount;
}

test('a mount that only reads, or whose upload ends in time, is flushed', async () => {
  const mounts = [mountUploadingFor('/reader', 0), mountUploadingFor('/quick', 9000)];
  const startedAt = Date.now();
  expect(await unfinishedWork(neverIdle, mounts, PAUSE)).toBeUndefined();
  expect(Date.now() - startedAt).toBeGreaterThanOrEqual(9000);
});

test('an upload that goes on, and a guest that does not answer, are named', async () => {
  const mounts = [mountUploadingFor('/reader', 0), mountUploadingFor('/slow', 60_000)];
  expect(await unfinishedWork(neverIdle, mounts, PAUSE)).toBe('The upload of /slow/x had not ended after 15 s.');
  const silent = { settleMounts: () => Promise.reject(new Error('No answer.')) };
  expect(await unfinishedWork(silent, mounts, PAUSE)).toContain('not confirm a flush of /reader, /slow');
});

/** A running sandbox with the writable mounts /a and /b. Its guest's mounts are busy until the times in `busyFor`. */
async function running({ busyFor = {}, open } = {}) {
  const startedAt = Date.now();
  const mounts = ['/a', '/b'].map((path) => ({ id: path, mount_path: path, outcome: {} }));
  const item = { status: 'running', mounts };
  const guest = {
    keepMounts: async () => mounts.map(({ id }) => id),
    async settleMounts(ids, waitMs, findOpen) {
      const left = Math.max(0, ...ids.map((id) => startedAt + (busyFor[id] ?? 0) - Date.now()));
      await vi.advanceTimersByTimeAsync(Math.min(left, waitMs));
      return { idle: left <= waitMs, open: findOpen && ids.some((id) => open?.startsWith(id)) ? [open] : [] };
    },
    uploadOpenFiles: async () => {},
  };
  const buckets = new Buckets({}, { item, write: async (decide) => Object.assign(item, decide(item)) }, () => {});
  const wake = () => buckets.start(1) ?? buckets.wake(guest);
  const flush = async (fields) => {
    Object.assign(item, fields);
    await buckets.flush(true);
    return { ...item, waitedMs: Date.now() - startedAt };
  };
  await wake();
  return { buckets, guest, item, wake, flush };
}

const ENDINGS = [{ status: 'destroying' }, { status: 'resuming', cold: true }, { status: 'resuming', rollback: {} }];

test.each(ENDINGS)('a close that is still downloading is waited for, or else reported: %o', async (ending) => {
  const quick = await running({ busyFor: { '/a': 9000 } });
  expect(await quick.flush(ending)).toMatchObject({ waitedMs: 9000 });
  expect(quick.item.flush_problem).toBeUndefined();
  const slow = await running({ busyFor: { '/a': 60_000 } });
  expect((await slow.flush(ending)).flush_problem).toContain('had not ended after 15 s');
});

test('a mount that never goes idle stops a detach, and is reported by a destroy that overtakes a pause', async () => {
  const { buckets, guest, flush } = await running({ busyFor: { '/a': 600_000 } });
  await expect(buckets.flushMount(guest, '/a', false)).rejects.toThrow('A read or a close in /a had not ended');
  expect(await buckets.flushMount(guest, '/a', true)).toContain('may not have reached the bucket');
  expect(await buckets.flushMount(guest, '/b', false)).toBeUndefined();
  const [, destroyed] = await Promise.all([flush({ status: 'pausing' }), flush({ status: 'destroying' })]);
  expect(destroyed.flush_problem).toContain('had not ended');
});

test('a pause waits for no reader and no open file, and notes their mounts until the next', async () => {
  const reader = await running({ busyFor: { '/a': 60_000 } });
  const { waitedMs, flush_problem, unflushed } = await reader.flush({ status: 'pausing' });
  expect([waitedMs, flush_problem]).toEqual([2000, undefined]);
  expect(unflushed).toEqual({ '/a': 'A read or a close in /a has not ended.' });
  await vi.advanceTimersByTimeAsync(60_000);
  expect((await reader.flush()).unflushed).toBeUndefined();

  const writer = await running({ open: '/b/log' });
  await writer.flush({ status: 'pausing' });
  writer.buckets.stop();
  expect((await writer.flush()).unflushed).toEqual({ '/b': '/b/log is open for writing.' });
});

test.each(ENDINGS)('the mounts of a guest that cannot be asked are named: %o', async (ending) => {
  const { buckets, flush } = await running();
  buckets.stop();
  expect((await flush(ending)).unflushed['/b']).toBe('The guest did not confirm a flush of /b.');
});

test.each([true, false])('a failed upload outlasts a fence (the guest wakes again: %s)', async (wakes) => {
  const { buckets, item, wake, flush } = await running();
  const [mount] = item.mounts;
  const refused = () => Promise.reject(new Error('No.'));
  await expect(proxy.rules.use(mount).writes.watch({ call: 'put', mount, name: 'x' }, refused)).rejects.toThrow();
  buckets.stop();
  if (wakes) await wake();
  const { flush_problem, unflushed = {} } = await flush({ status: 'pausing' });
  expect(flush_problem).toBe('/a/x did not reach the bucket: No.');
  expect(Object.keys(unflushed)).toEqual(wakes ? [] : ['/a', '/b']);
});
