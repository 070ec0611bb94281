import fc from 'fast-check';
import { expect, test } from 'vitest';
import { canMove, STATUSES } from '../../shared/lifecycle.ts';
import { applyEdit } from '../../shared/store/sandbox-edit.ts';
import { failureOf } from '../../shared/store/sandbox-reason.ts';
import { hasUnsavedWork, stateOf, storedState } from '../../shared/store/sandbox-state.ts';
import * as to from '../../shared/store/sandbox-transitions.ts';

const owner = { host_id: 'host-1', url: 'u', queue_url: 'q', reservation_id: 'r1' };
const otherOwner = { ...owner, host_id: 'host-2', reservation_id: 'r2' };
const host = { id: 'host-1', heartbeat_at: 0 };
const target = { saved: { ref: 'family/target' }, shared: [] };
const by = to.orderedBy('key', 'test', 'req');
const reason = { code: 'vm_ended', error: 'The VMM died.', has_disk: true };
const item = (stored) => ({
  ...{ id: 'sb-1', account_id: 'a', owner_epoch: 1, runs: 0, ordered: {}, envs: [], shared: [], held: [] },
  ...{ checkpoints_wanted: [], follow_ups: [], ...stored },
});
const after = (start, ...transitions) => transitions.reduce((now, next) => applyEdit(now, next(now)), item(start));
const unknown = { code: 'unknown', text: 'Why.' };

test.each([
  [{ status: 'forking', source: 'snap-1' }, { checkpointId: 'snap-1' }],
  [
    { status: 'running', owner, unsaved: true, reason: 'Why.' },
    { owner, reason: unknown },
  ],
  [
    { status: 'pausing', owner, unsaved: true, leaving: true },
    { owner, unsaved: true, next: 'relocate' },
  ],
  [
    { status: 'paused', destroy_refused: true },
    { next: 'stay', destroyRefused: true },
  ],
  [
    { status: 'resuming', owner },
    { owner, unsaved: false, from: 'memory' },
  ],
  [
    { status: 'resuming', owner, cold: true },
    { owner, unsaved: false, from: 'disk' },
  ],
  [
    { status: 'resuming', owner, rollback: target },
    { owner, unsaved: false, from: target },
  ],
  [
    { status: 'error', owner, unsaved: true, interrupted: 'resuming', cold: true, reason: 'Why.' },
    { kind: 'interrupted', owner, unsaved: true, interrupted: { status: 'resuming', from: 'disk' }, reason: unknown },
  ],
  [
    { status: 'error', owner, leaving: true, reason: 'Why.' },
    { kind: 'rescuing', owner, unsaved: false, reason: unknown },
  ],
  [
    { status: 'error', rescued: target.saved, reason: 'Why.' },
    { kind: 'released', rescued: target.saved, unsaved: false, reason: unknown },
  ],
])('the stored attributes %j are read as their state, and written back the same', (stored, state) => {
  expect(stateOf(stored)).toEqual({ status: stored.status, ...state });
  const { reason_code: _, ...written } = storedState(stateOf(stored));
  expect(written).toEqual({ unsaved: false, ...stored });
});

test('a code is ignored once a writer that knows no codes has replaced its text', () => {
  const stored = storedState({ status: 'failed', reason });
  expect(stateOf(stored).reason).toEqual(reason);
  expect(stateOf({ ...stored, reason: 'Why.' }).reason).toEqual(unknown);
  expect(stateOf({ ...stored, status: 'running', reason: undefined }).reason).toBeUndefined();
});

test('a sandbox in error is told once that its host is away', () => {
  const lost = after(
    { status: 'running', owner },
    (now) => to.markError(now, reason, 'disk'),
    (now) => to.loseHost(now, host),
  );
  expect(failureOf(lost)).toMatch(/^The VMM died\. Resume it with .* While host host-1 is away, .*last_durable_at\.$/);
  expect(to.loseHost(lost, host)).toBeUndefined();
  const withoutCode = { ...lost, reason_code: undefined };
  expect([to.loseHost(withoutCode, host), failureOf(withoutCode)]).toEqual([undefined, failureOf(lost)]);
});

test('a host that returns goes on with a drain, and not with a rollback', () => {
  const lose = (now) => to.loseHost(now, host);
  const drained = after(
    { status: 'running', owner },
    (now) => to.pause(now, by, { next: 'relocate' }),
    lose,
    to.regainHost,
  );
  expect(stateOf(drained)).toEqual({ status: 'pausing', owner, unsaved: true, next: 'relocate' });
  const rolling = after({ status: 'running', owner }, (now) => to.resume(now, by, owner, target), lose);
  expect(to.regainHost(rolling)).toBeUndefined();
  expect(failureOf(rolling)).toContain('The rollback did not happen.');
});

const resume = (from, elsewhere) => (now) => {
  const keepsOwner = now.owner && !(elsewhere && now.status === 'error');
  const applies = ['running', 'pausing', 'paused', 'error'].includes(now.status);
  return applies ? to.resume(now, by, keepsOwner ? now.owner : otherOwner, from) : undefined;
};
const TRANSITIONS = {
  pause: (now) => to.pause(now, by),
  drain: (now) => to.pause(now, by, { next: 'relocate' }),
  cancelRelocation: (now) => to.cancelRelocation(now),
  resume: resume('memory'),
  resumeElsewhere: resume('disk', true),
  reboot: resume('disk'),
  rollBack: resume(target),
  rescue: to.rescue,
  destroy: (now) => to.destroy(now, by),
  finishFork: (now) => to.finishFork(now),
  markRunning: (now) => to.markRunning(now),
  markSaved: to.markSaved,
  finishPause: to.finishPause,
  finishRollback: to.finishRollback,
  finishRescue: (now) => to.finishRescue(now, { rescued: target.saved }),
  finishDestroy: to.finishDestroy,
  markFailed: (now) => to.markFailed(now, reason),
  vmEnded: (now) => to.markError(now, reason, 'disk'),
  diskGone: (now) => to.markError(now, reason, 'room'),
  loseHost: (now) => to.loseHost(now, { ...host, id: now.owner?.host_id ?? '' }),
  regainHost: to.regainHost,
};

test('any series of transitions makes legal moves, is stored whole, and gives up no work in silence', () => {
  const moves = new Set();
  const names = fc.array(fc.constantFrom(...Object.keys(TRANSITIONS)), { minLength: 40, maxLength: 80 });
  const starts = fc.constantFrom(
    { status: 'creating', owner },
    { status: 'forking', source: 's', owner },
    { status: 'forking', source: 's' },
  );
  fc.assert(
    fc.property(starts, names, (start, series) => {
      let now = item(start);
      for (const name of series) {
        const edit = TRANSITIONS[name](now);
        if (!edit) continue;
        const next = applyEdit(now, edit);
        expect(stateOf(next)).toEqual(edit.state);
        const dropsWork = hasUnsavedWork(stateOf(now)) && !hasUnsavedWork(stateOf(next));
        const isAllowed =
          ['markSaved', 'destroy', 'diskGone'].includes(name) ||
          (now.status === 'error' && next.status === 'resuming' && name !== 'regainHost');
        expect(dropsWork && !isAllowed, name).toBe(false);
        if (now.status !== next.status) moves.add(`${now.status} ${next.status}`);
        now = next;
      }
    }),
    { seed: 1, numRuns: 2000 },
  );
  const legal = STATUSES.flatMap((from) =>
    STATUSES.filter((next) => next !== from && canMove(from, next)).map((next) => `${from} ${next}`),
  );
  expect([...moves].sort()).toEqual(legal.sort());
});
