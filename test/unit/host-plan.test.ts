import fc from 'fast-check';
import { expect, test } from 'vitest';
import { nextStep } from '../../host-agent/sandbox/plan.ts';
import { hasUnsavedWork, stateOf } from '../../shared/store/sandbox-state.ts';

const frozen = { capture_id: 7 };
const rollback = { saved: {}, shared: [] };
const [NOTHING, DISK, VM] = [
  { hasVm: false, hasDisk: false },
  { hasVm: false, hasDisk: true },
  { hasVm: true, hasDisk: true },
];
const plan = (stored, local) => nextStep(stateOf({ owner: {}, ...stored }), { ...local, frozen: stored.frozen });
const LOSS = { do: 'report-loss' };
const resuming = { status: 'resuming', unsaved: true };
const pausing = { status: 'pausing', unsaved: true };

test.each([
  ['a fork waits for its snapshot', { status: 'forking' }, NOTHING, { do: 'wait' }],
  ['a create restores', { status: 'creating' }, NOTHING, { do: 'start', from: 'snapshot' }],
  ['a resume restores', { status: 'resuming' }, DISK, { do: 'start', from: 'snapshot' }],
  ['a resume during an upload restarts the VM', { ...resuming, frozen }, VM, { do: 'start', from: 'stopped-vm' }],
  ['without the VM it looks for the capture', { ...resuming, frozen }, DISK, { do: 'check-capture', capture: frozen }],
  [
    'and saves one that is whole',
    { ...resuming, frozen },
    { ...DISK, hasCapture: true },
    { do: 'save-capture', capture: frozen },
  ],
  ['and reports one that is not', { ...resuming, frozen }, { ...DISK, hasCapture: false }, LOSS],
  ['a reboot needs only the disk', { ...resuming, cold: true }, DISK, { do: 'start', from: 'disk' }],
  ['a reboot does not fall back to an older disk', { ...resuming, cold: true }, NOTHING, LOSS],
  ['a cold resume boots the saved disk', { status: 'resuming', cold: true }, NOTHING, { do: 'start', from: 'disk' }],
  ['a rollback of a running guest', { ...resuming, rollback }, VM, { do: 'roll-back' }],
  ['a rollback of a paused one', { status: 'resuming', rollback }, NOTHING, { do: 'roll-back' }],
  ['a rollback that could not be undone', { ...resuming, rollback }, DISK, LOSS],
  ['a running guest', { status: 'running', unsaved: true }, VM, { do: 'keep-running' }],
  ['a running guest whose VM has ended', { status: 'running', unsaved: true }, DISK, LOSS],
  ['a pause captures the guest', pausing, VM, { do: 'upload-pause' }],
  ['a pause waits for its upload', { ...pausing, frozen }, { ...DISK, uploadingCaptureId: 7 }, { do: 'wait' }],
  [
    "a pause looks for an earlier agent's capture",
    { ...pausing, frozen },
    VM,
    { do: 'check-capture', capture: frozen },
  ],
  ['and uploads it', { ...pausing, frozen }, { ...DISK, hasCapture: true }, { do: 'upload-pause', capture: frozen }],
  ['or captures again', { ...pausing, frozen }, { ...VM, hasCapture: false }, { do: 'upload-pause' }],
  ['a pause with nothing to save from', { ...pausing, frozen }, { ...DISK, hasCapture: false }, LOSS],
  ['a pause that is in the bucket', { status: 'pausing' }, VM, { do: 'finish-pause' }],
  ['an error waits for its user', { status: 'error' }, DISK, { do: 'wait' }],
  ['a drain rescues its disk', { status: 'error', leaving: true }, DISK, { do: 'rescue-disk' }],
  ['a host that returns', { status: 'error', interrupted: 'pausing', leaving: true }, DISK, { do: 'carry-on' }],
  ['a host that returns without the VM', { status: 'error', interrupted: 'running' }, DISK, LOSS],
  ['a destroy', { status: 'destroying' }, NOTHING, { do: 'destroy' }],
])('%s', (_name, order, local, step) => {
  expect(plan(order, local)).toEqual(step);
});

const maybe = (...values) => fc.constantFrom(undefined, ...values);
const anyOrder = fc.record({
  status: fc.constantFrom('forking', 'creating', 'resuming', 'running', 'pausing', 'error', 'destroying'),
  unsaved: maybe(true),
  frozen: maybe(frozen),
  cold: maybe(true),
  rollback: maybe(rollback),
  interrupted: maybe('running', 'pausing', 'resuming'),
  leaving: maybe(true),
});
const anyLocal = fc.record({
  hasVm: fc.boolean(),
  hasDisk: fc.boolean(),
  hasCapture: maybe(true, false),
  uploadingCaptureId: maybe(6, 7),
});
const always = (check) =>
  fc.assert(
    fc.property(anyOrder, anyLocal, (order, local) => void check(plan(order, local), order, local)),
    { seed: 1, numRuns: 5000 },
  );

test('no step gives up work that is not in the bucket, unless the sandbox is to be destroyed', () => {
  always((step, order, { hasDisk }) => {
    const dropsLocalState =
      step.do === 'finish-pause' || step.from === 'snapshot' || (step.from === 'disk' && !hasDisk);
    expect(hasUnsavedWork(stateOf(order)) && dropsLocalState).toBe(false);
    expect(step.do === 'destroy').toBe(order.status === 'destroying');
  });
});

test('a guest runs only on an order to run, and a capture is asked about once', () => {
  always((step, { status }, { hasCapture }) => {
    if (step.do === 'start' || step.do === 'keep-running')
      expect(['creating', 'resuming', 'running']).toContain(status);
    if (step.do === 'check-capture') expect(hasCapture).toBeUndefined();
  });
});
