import { expect, test } from 'vitest';
import { PastEpochs } from '../../host-agent/sandbox/orders.ts';
import { TICKET_TTL_MS } from '../../shared/limits.ts';
import { fromText, hasOutcome, toText } from '../../shared/protocols/host/orders.ts';

const item = (fields) => ({
  ...{ id: 'sb-1', generation: 5, status: 'resuming', owner_epoch: 3, owner: { lease_id: 'lease' }, updated_at: 0 },
  ...{ follow_ups: [], checkpoints_wanted: [], ...fields },
});

test('a host trusts an item only if it is young, of its present lease and of an epoch that it has not had', () => {
  const past = new PastEpochs();
  past.add('sb-1', 1, 0);
  expect(past.isStillOwner(item(), 'lease', 1)).toBe(true);
  expect(past.isStillOwner(item(), 'next lease', 1)).toBe(false);
  expect(past.isStillOwner(item({ owner: {} }), undefined, 1)).toBe(false);
  expect(past.isStillOwner(item(), 'lease', TICKET_TTL_MS)).toBe(false);
  past.add('sb-1', 3, 1);
  // Other sandboxes come and go, and at no time is the item both young and forgotten.
  for (let now = 1; now < 3 * TICKET_TTL_MS; now += 500) {
    past.add(`sb-${now + 1}`, 1, now);
    expect(past.isStillOwner(item(), 'lease', now)).toBe(false);
  }
});

test('an order has its outcome once the sandbox has moved on and given back its room, or served the checkpoint', () => {
  const order = { item: item({ status: 'pausing' }) };
  const later = (fields) => item({ generation: 6, ...fields });
  expect(hasOutcome(order, item({ generation: 4, status: 'running' }))).toBe(false);
  expect(hasOutcome(order, later({ status: 'pausing' }))).toBe(false);
  expect(hasOutcome(order, later({ status: 'paused', follow_ups: [{ kind: 'release_room' }] }))).toBe(false);
  expect(hasOutcome(order, later({ status: 'paused', follow_ups: [{ kind: 'audit' }] }))).toBe(true);
  const delivering = later({ follow_ups: [{ kind: 'deliver', checkpoint_id: 'snap' }] });
  const outcomes = [later({ checkpoints_wanted: ['snap'] }), delivering, later()];
  expect(outcomes.map((now) => hasOutcome({ ...order, checkpointId: 'snap' }, now))).toEqual([false, false, true]);
});

test("an item's bytes survive the call", () => {
  const sent = item({ a: { data: Buffer.from([0, 255]) }, b: new Uint8Array([1]), labels: [['$bytes', '']] });
  expect(fromText(toText(sent))).toEqual({ ...sent, b: Buffer.from([1]) });
});
