import { closeSync, ftruncateSync, openSync, readSync, statSync, writeFileSync } from 'node:fs';
import { MIB } from '../../shared/units.ts';

const LOG_MAX_BYTES = 32 * MIB;

/**
 * Moves the lines of a log that has passed its limit to `PATH.1`, replacing what that held. The writer keeps its
 * descriptor, so the lines are copied and the log is emptied in place, straight after a read has found no more.
 */
export function rotateLog(path: string): void {
  if ((statSync(path, { throwIfNoEntry: false })?.size ?? 0) <= LOG_MAX_BYTES) return;
  const log = openSync(path, 'r+');
  try {
    const older = openSync(`${path}.1`, 'w', 0o600);
    try {
      const buffer = Buffer.allocUnsafe(MIB);
      for (let count = readSync(log, buffer); count > 0; count = readSync(log, buffer)) {
        writeFileSync(older, buffer.subarray(0, count));
      }
      ftruncateSync(log);
    } finally {
      closeSync(older);
    }
  } finally {
    closeSync(log);
  }
}
