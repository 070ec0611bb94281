import fc from 'fast-check';
import { expect, test } from 'vitest';
import { OutputLog, REPLAY_MAX_BYTES } from '../../guest-agent/output-log.ts';

const pattern = Buffer.from(Array.from({ length: 70_000 }, (_, index) => index % 251));
const step = fc.oneof(
  {
    weight: 8,
    arbitrary: fc.record({ stream: fc.constantFrom('stdout', 'stderr'), bytes: fc.integer({ min: 1, max: 65_536 }) }),
  },
  { weight: 1, arbitrary: fc.constant('read') },
);

test('a reader that holds the log gets every byte once, on its stream, however slowly it reads', () => {
  const property = fc.property(fc.array(step, { maxLength: 200, size: 'max' }), fc.boolean(), (steps, mayGrow) => {
    const log = new OutputLog(() => mayGrow);
    const written = { stdout: [], stderr: [] };
    const read = { stdout: [], stderr: [] };
    let passed = 0;
    let total = 0;
    const readBatch = () => {
      expect(log.oldestSeq).toBeLessThanOrEqual(passed + 1);
      const { chunks, data } = log.read(passed);
      let at = 0;
      for (const [stream, bytes] of chunks) {
        read[stream].push(data.subarray(at, at + bytes));
        at += bytes;
      }
      passed += chunks.length;
    };
    for (const next of steps) {
      const room = next === 'read' ? 0 : log.room(passed);
      if (room === 0) {
        readBatch();
        continue;
      }
      const data = pattern.subarray(total % 251).subarray(0, Math.min(room, next.bytes));
      log.append(next.stream, data);
      written[next.stream].push(data);
      total += data.length;
      expect(log.capacity).toBeLessThanOrEqual(REPLAY_MAX_BYTES);
    }
    while (passed < log.newestSeq) readBatch();
    for (const stream of ['stdout', 'stderr']) {
      expect(Buffer.concat(read[stream]).equals(Buffer.concat(written[stream]))).toBe(true);
    }
  });
  fc.assert(property, { seed: 1, numRuns: 100 });
});
