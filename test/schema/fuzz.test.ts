import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { expect, onTestFinished, test } from 'vitest';
import { programPath } from '../../shared/programs.ts';
import { INSTALL_TIMEOUT_MS } from '../support/tools.ts';

test('a short run of Schemathesis gets no 500, and no answer that breaks its schema', {
  timeout: INSTALL_TIMEOUT_MS,
}, async () => {
  const child = spawn(process.execPath, [programPath('test-schema'), '--phases=fuzzing', '--max-examples=3']);
  onTestFinished(() => void child.kill());
  const [[code], stdout, stderr] = await Promise.all([once(child, 'exit'), text(child.stdout), text(child.stderr)]);
  expect(code, stdout + stderr).toBe(0);
  expect(stderr).toMatch(/Answers by status: \{"200":\d{3}/);
});
