import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { LAST_WORD_MS, RevocationWatch } from '../../functions/api/http/revocation/watch.ts';

beforeEach(() => vi.useFakeTimers());
afterEach(() => vi.useRealTimers());

const pass = (ms) => vi.advanceTimersByTimeAsync(ms);

function watched() {
  const watch = new RevocationWatch();
  const isValid = vi.fn(async () => true);
  const cuts = [];
  const open = () => watch.add({ id: 'one', kind: 'API key', isValid }, ({ code }) => cuts.push(code));
  return { isValid, cuts, open };
}

test('a call is cut within 5 s, whenever it began and its credential was revoked', async () => {
  for (let beganAt = 0; beganAt <= 2000; beganAt += 125) {
    for (let revokedAfter = 0; revokedAfter <= 2000; revokedAfter += 125) {
      const { isValid, cuts, open } = watched();
      open();
      await pass(beganAt);
      open();
      await pass(revokedAfter);
      isValid.mockImplementation(() => new Promise((resolve) => setTimeout(resolve, 1000, false)));
      await pass(5000 - LAST_WORD_MS);
      expect(cuts).toEqual(['unauthorized', 'unauthorized']);
    }
  }
});

test('reads do not grow with open calls, and short or ended calls cause none', async () => {
  const { isValid, open } = watched();
  const releases = Array.from({ length: 500 }, open);
  await pass(60_000);
  expect(isValid).toHaveBeenCalledTimes(30);
  for (const release of releases) release();
  for (let release = open(), count = 0; count <= 100; count++) {
    await pass(200);
    const next = count < 100 && open();
    release();
    release = next;
  }
  expect([isValid.mock.calls.length, vi.getTimerCount()]).toEqual([30, 0]);
});

test('an outage cuts nothing for five minutes, and a revocation counts as soon as it can be read', async () => {
  const [recovering, away, hanging] = [watched(), watched(), watched()];
  for (const { isValid } of [recovering, away]) isValid.mockRejectedValue(new Error('The table is away.'));
  hanging.isValid.mockReturnValue(new Promise(() => {}));
  for (const { open } of [recovering, away, hanging]) open();
  await pass(290_000);
  expect([recovering.cuts, away.cuts, hanging.cuts]).toEqual([[], [], []]);
  recovering.isValid.mockResolvedValue(false);
  await pass(12_000);
  expect([recovering.cuts, away.cuts, hanging.cuts]).toEqual([
    ['unauthorized'],
    ['outcome_unknown'],
    ['outcome_unknown'],
  ]);
  expect(hanging.isValid).toHaveBeenCalledTimes(2);
});

test('a read says nothing of a call that was admitted after it began', async () => {
  const { isValid, cuts, open } = watched();
  isValid.mockImplementationOnce(() => new Promise((resolve) => setTimeout(resolve, 1000, false)));
  open();
  await pass(2500);
  open();
  await pass(10_000);
  expect(cuts).toEqual(['unauthorized']);
});
