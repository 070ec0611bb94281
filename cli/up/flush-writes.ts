// dynalite answers once LevelDB has appended a write to its log, which a power cut would take back. By then a host may
// have dropped its own copy of a paused sandbox, so the answer has to wait for the disk.
import { readdir } from 'node:fs/promises';
import type { Server, ServerResponse } from 'node:http';
import { join } from 'node:path';
import { log } from '../../shared/log.ts';
import { syncPath, unlessAbsent } from '../../shared/system/local-file.ts';

const WRITES = /\.(Put|Update|Delete|Create|BatchWrite)\w+$/;

/** A log may be gone by now, but LevelDB removes one only after its contents have been flushed elsewhere. */
const flush = (path: string): Promise<unknown> => unlessAbsent(syncPath(path));

export function flushBeforeAnswering(server: Server, dataDir: string): void {
  let knownLogs = '';
  const flushLogs = async (): Promise<void> => {
    const logs = (await readdir(dataDir)).filter((name) => name.endsWith('.log'));
    const isKnown = logs.join() === knownLogs;
    await Promise.all([...logs.map((name) => flush(join(dataDir, name))), isKnown || flush(dataDir)]);
    knownLogs = logs.join();
  };
  server.prependListener('request', ({ headers }, response: ServerResponse) => {
    if (!WRITES.test(String(headers['x-amz-target']))) return;
    const end = response.end.bind(response);
    response.end = (body?: unknown) => {
      flushLogs().then(
        () => end(body),
        (error: unknown) => {
          log.error('could not flush the table', { error });
          response.destroy();
        },
      );
      return response;
    };
  });
}
