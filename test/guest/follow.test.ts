import { expect, test, vi } from 'vitest';
import { follow } from '../../host-agent/http/follow.ts';
import { RunningCommand } from '../../host-agent/http/running-command.ts';
import { Gate } from '../../host-agent/sandbox/gate.ts';
import { TorporError } from '../../shared/errors.ts';
import { collect, eventually } from '../support/stack.ts';

test('a follower that falls behind does not keep a command from being killed when the other leaves', async () => {
  const guest = {
    read: () => Promise.reject(new TorporError('output_evicted', 'Gone.')),
    getProcess: async () => ({ leader_exited: false }),
    release: async () => {},
    terminate: vi.fn(),
  };
  const access = new Gate().open(guest);
  const report = vi.fn();
  new RunningCommand(access, 'p', 0, report);
  const join = (signal) => follow({ access, processId: 'p', first: { chunks: [] }, after: 0, signal });
  const owner = new AbortController();
  join(owner.signal);
  expect((await collect(join(new AbortController().signal))).at(-1)).toMatchObject({ broken: 'Gone.' });
  expect(report).not.toHaveBeenCalled();

  owner.abort();
  await eventually(() => guest.terminate.mock.calls.length > 0);
  expect(report.mock.calls).toEqual([['killed when its client left', undefined]]);
});
