import fc from 'fast-check';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { ConnectionError } from '../../sdk/index.ts';
import { TerminalInput } from '../../sdk/sandbox/terminal-input.ts';

beforeEach(() => vi.useFakeTimers());
afterEach(() => vi.useRealTimers());

const keys = (text) => new TextEncoder().encode(text);

/** Writes each key's bytes once, as the API does. `nextFate` says what becomes of each try. */
function terminalWith(nextFate) {
  const seen = new Set();
  const terminal = {
    text: '',
    async write(bytes, { idempotencyKey }) {
      const fate = nextFate();
      await new Promise((resolve) => setTimeout(resolve, 30));
      if (fate === 'refused') throw new Error('Refused.');
      if (fate !== 'request lost' && !seen.has(idempotencyKey)) {
        seen.add(idempotencyKey);
        terminal.text += new TextDecoder().decode(bytes);
      }
      if (fate?.endsWith('lost')) throw new ConnectionError('Lost.');
    },
  };
  return terminal;
}

test('the terminal gets all that was typed, or else a beginning of it and the user is told', async () => {
  const fates = fc.array(fc.constantFrom('fine', 'fine', 'request lost', 'request lost', 'answer lost', 'refused'));
  const pauses = fc.array(fc.nat(700), { minLength: 1, maxLength: 26 });
  const property = fc.asyncProperty(fates, pauses, fc.nat(30), async (planned, pausesMs, pageLeftAt) => {
    const left = [...planned];
    const terminal = terminalWith(() => left.shift());
    let typing = new TerminalInput(() => {});
    typing.attach(terminal);
    let typed = '';
    for (const [index, pauseMs] of pausesMs.entries()) {
      if (index === pageLeftAt) {
        const earlier = typing;
        typing = new TerminalInput(() => {});
        typing.attach(terminal, earlier);
      }
      typed += String.fromCharCode(97 + index);
      typing.type(keys(typed.at(-1)));
      await vi.advanceTimersByTimeAsync(pauseMs);
    }
    await vi.runAllTimersAsync();
    const wasRefused = planned.slice(0, planned.length - left.length).includes('refused');
    expect(typing.state.is).toBe(wasRefused ? 'stopped' : 'flowing');
    expect(terminal.text).toBe(wasRefused ? typed.slice(0, terminal.text.length) : typed);
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test('keys that could not be sent for two minutes are never sent, and Ctrl-C goes on', async () => {
  let fate = 'request lost';
  const terminal = terminalWith(() => fate);
  const states = [];
  const typing = new TerminalInput(({ is }) => states.push(is));
  typing.type(keys('old'));
  typing.attach(terminal);
  await vi.advanceTimersByTimeAsync(121_000);
  fate = 'fine';
  for (const text of ['ignored\r', '\x03', 'new']) typing.type(keys(text));
  await vi.runAllTimersAsync();
  expect([terminal.text, states]).toEqual(['\x03new', ['delayed', 'stopped', 'flowing']]);
});
