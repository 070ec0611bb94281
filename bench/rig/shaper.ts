import { fork } from 'node:child_process';
import { once } from 'node:events';
import type { AddressInfo } from 'node:net';
import { programPath } from '../../shared/programs.ts';
import type { Undo } from '../../shared/undo.ts';
import { stopChild } from '../../test/support/tools.ts';
import type { Route, Traffic } from './shape.ts';

/** A proxy that makes one local server as far away as the service that it stands in for. */
export interface Shaper {
  /** A socket's address, or the path of a Unix socket. */
  address: AddressInfo | string;
  traffic(): Promise<Traffic>;
}

/** Each has a process of its own, so that a download does not hold up a table call. */
export async function startShaper(route: Route, undo: Undo): Promise<Shaper> {
  const options = { execArgv: [], detached: true, stdio: 'ignore' as const };
  const child = fork(programPath('bench-shaper'), [JSON.stringify(route)], options);
  undo.add(() => stopChild(child));
  const [report] = await once(child, 'message');
  if (!report.ready) throw new Error(`A proxy did not start: ${report.failed}`);
  return {
    address: report.ready.address,
    async traffic() {
      child.send('traffic');
      return (await once(child, 'message'))[0];
    },
  };
}
