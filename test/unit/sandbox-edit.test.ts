import fc from 'fast-check';
import { expect, test } from 'vitest';
import { refsHeldBy } from '../../functions/control/store/holders.ts';
import { canMove, isFinal, STATUSES } from '../../shared/lifecycle.ts';
import { applyEdit, expiryOf } from '../../shared/store/sandbox-edit.ts';
import { storedEdit } from '../support/stored-edit.ts';

const owner = (reservation_id) => ({ host_id: 'host-1', url: 'u', queue_url: 'q', reservation_id });
const saved = (id) => ({ ref: `family/${id}` });
const item = (fields) => ({
  ...{ id: 'sb-1', account_id: 'a', status: 'running', owner: owner('r1'), owner_epoch: 1, created_at: 1000, runs: 0 },
  ...{
    envs: [['KEY', 'secret']],
    shared: [],
    held: [],
    checkpoints_wanted: [],
    follow_ups: [],
    ordered: {},
    ...fields,
  },
});
const edit = (before, fields) => applyEdit(before, storedEdit(before, fields));
const followUps = (after, kind) => after.follow_ups.filter((followUp) => followUp.kind === kind);

test('every status can end, and nothing leaves a final one', () => {
  for (const status of STATUSES) {
    expect(isFinal(status) || canMove(status, 'destroying'), status).toBe(true);
    for (const next of STATUSES.filter((other) => !canMove(status, other))) {
      expect(() => edit(item({ status }), { status: next })).toThrow(`from ${status} to ${next}`);
    }
  }
  expect(STATUSES.filter(isFinal)).toEqual(['destroyed', 'failed']);
});

test('the epoch moves, and the room is given back, exactly when the owner changes', () => {
  const sameOwner = edit(item(), { status: 'running', owner: { ...owner('r1'), url: 'moved' } });
  expect([sameOwner.owner_epoch, sameOwner.follow_ups]).toEqual([1, []]);
  for (const next of [undefined, owner('r2')]) {
    const after = edit(item({ held: ['family/a'] }), { status: 'running', owner: next });
    expect(after).toMatchObject({ owner_epoch: 2, held: [] });
    expect(followUps(after, 'release_room')).toMatchObject([{ reservation_id: 'r1' }]);
  }
});

test('a snapshot promised to a checkpoint stays held after the sandbox has moved on, even past its end', () => {
  const promised = edit(item({ checkpoints_wanted: ['c1', 'c2'] }), {
    saved: saved('a'),
    deliver: { to: ['c1'] },
  });
  const gone = edit(edit(promised, { status: 'destroying', saved: saved('b') }), { status: 'destroyed' });
  expect(refsHeldBy(gone)).toEqual(['family/a']);
  expect(followUps(gone, 'deliver').map(({ checkpoint_id, outcome }) => [checkpoint_id, 'reason' in outcome])).toEqual([
    ['c1', false],
    ['c2', true],
  ]);
  expect(gone.envs).toEqual([['KEY', '']]);
});

test('runs never overlap and add up to the time that the guest ran, however often a write is repeated', () => {
  const cycle = fc.record({
    idle: fc.integer({ min: 1, max: 99 }),
    ran: fc.nat(99),
    joined: fc.boolean(),
    repeats: fc.nat(2),
  });
  fc.assert(
    fc.property(fc.array(cycle), (cycles) => {
      let [sandbox, now, stopped_at] = [item(), 1, undefined];
      const write = (meter, repeats) => {
        for (let n = 0; n <= repeats; n++) sandbox = edit(sandbox, { meter });
      };
      for (const { idle, ran, joined, repeats } of cycles) {
        now += idle;
        if (!joined) write({ stopped_at }, repeats);
        write({ stopped_at: joined ? stopped_at : undefined, started_at: now }, repeats);
        now += ran;
        stopped_at = now;
      }
      write({ stopped_at }, 0);
      const bills = followUps(sandbox, 'bill').map(({ number, started_at, ended_at }) => [
        number,
        ended_at - started_at,
      ]);
      expect(bills).toEqual(cycles.map(({ ran }, index) => [index + 1, ran]));
    }),
    { seed: 1 },
  );
});

test('the earlier of the two limits counts, and the paused one only while paused', () => {
  const limits = { destroy_after_seconds: 100, destroy_after_paused_seconds: 10, paused_at: 5000 };
  expect(expiryOf(item())).toBeUndefined();
  expect(expiryOf(item(limits))).toEqual({ at: 101_000, cause: 'lifetime limit' });
  expect(expiryOf(item({ ...limits, status: 'paused' }))).toEqual({ at: 15_000, cause: 'paused limit' });
});

test('a pause that waits for other clients outlasts a drain and a lost lease, and no other stop', () => {
  const pause_when_idle = { actor: 'key', request_id: 'req', waiting: true };
  const after = (...edits) =>
    edits.reduce((now, fields) => edit(now, fields), item({ pause_when_idle })).pause_when_idle;
  const moved = [
    { status: 'pausing', leaving: true },
    { status: 'paused' },
    { status: 'resuming', owner: owner('r2') },
    { status: 'running' },
  ];
  expect(after(...moved)).toEqual(pause_when_idle);
  expect(after({ status: 'error', interrupted: 'running' }, { status: 'running' })).toEqual(pause_when_idle);
  for (const status of ['pausing', 'error', 'destroying']) expect(after({ status })).toBeUndefined();
});
