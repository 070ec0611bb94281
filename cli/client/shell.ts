import { constants } from 'node:os';
import type { Exit, Process, Sandbox } from '../../sdk/index.ts';
import { keptOutput } from '../../sdk/sandbox/process.ts';
import { TerminalInput } from '../../sdk/sandbox/terminal-input.ts';
import { messageOf } from '../../shared/errors.ts';
import { Serial } from '../../shared/serial.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { EXIT_BY_SIGNAL, printable, write } from '../terminal.ts';

const [RETURN, TILDE, DOT] = [0x0d, 0x7e, 0x2e];
/** How long the last keys, or a hang-up, may take to reach the sandbox. */
const HANG_UP_WAIT_MS = 10 * SECOND_MS;
/** Leaves the alternate screen, shows the cursor, and ends mouse reports, bracketed paste and colours. */
const RESET_MODES = '\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[0m';

/** Finds ssh's `~.` at the start of a line. There, `~~` is one tilde. */
export class Escapes {
  #state: 'line start' | 'tilde' | 'in line' = 'line start';

  /** The keys to pass on, and whether the user wants to leave after them. */
  read(typed: Uint8Array): { keys: Uint8Array; detach: boolean } {
    const keys: number[] = [];
    for (const key of typed) {
      const before = this.#state;
      if (before === 'tilde' && key === DOT) return { keys: Uint8Array.from(keys), detach: true };
      if (before === 'tilde' && key !== TILDE) keys.push(TILDE);
      this.#state = before === 'line start' && key === TILDE ? 'tilde' : key === RETURN ? 'line start' : 'in line';
      if (this.#state !== 'tilde') keys.push(key);
    }
    return { keys: Uint8Array.from(keys), detach: false };
  }
}

export function terminalSize(): { rows: number; cols: number } {
  return { rows: process.stdout.rows || 24, cols: process.stdout.columns || 80 };
}

/** Shows all the output that is still kept, and then what follows. */
async function showOutput(terminal: Process, signal: AbortSignal): Promise<void> {
  const onWait = (): void => void process.stderr.write('\r\n[The sandbox is paused. A key wakes it.]\r\n');
  for await (const { data } of keptOutput(terminal, 0, { signal, onWait })) await write(process.stdout, data);
}

/** Sends SIGHUP to the shell, as a closed window does. `kill` would reach only the job in the foreground. */
async function hangUp(sandbox: Sandbox, terminal: Process): Promise<void> {
  const signal = AbortSignal.timeout(HANG_UP_WAIT_MS);
  // Waking a sandbox for this would leave its meter running.
  if ((await sandbox.refresh({ signal })).status !== 'running') return;
  const { pid, leader_exited } = await terminal.describe({ signal });
  if (!leader_exited) await sandbox.exec(`kill -HUP ${pid}`, { user: 'root', signal });
}

/** Joins this terminal to a sandbox's. Gives how that one ended, or nothing if the user left it running. */
export async function attach(sandbox: Sandbox, terminal: Process): Promise<Exit | undefined> {
  const { stdin, stdout } = process;
  const left = new AbortController();
  const escapes = new Escapes();
  const typing = new TerminalInput((state) => {
    if (state.is !== 'stopped' || terminal.exit) return;
    const why = printable(messageOf(state.error));
    process.stderr.write(`\x07\r\n[Some keys did not arrive. ${why} Press Ctrl-C to drop the line and go on.]\r\n`);
  });
  typing.attach(terminal);
  // A failed resize needs no report, since its cause also ends the output.
  const ignore = (): void => {};
  const onKeys = (typed: Buffer): void => {
    const { keys, detach } = escapes.read(typed);
    if (keys.length > 0) typing.type(keys);
    if (detach) left.abort();
  };
  // Resizes are sent in order, so that the last size is the one that stays.
  const resizes = new Serial();
  const onResize = (): void => void resizes.run(() => terminal.resize(terminalSize())).catch(ignore);
  let isGone = false;
  const onGone = (name: NodeJS.Signals): void => {
    if (isGone) return;
    isGone = true;
    void hangUp(sandbox, terminal)
      .catch(ignore)
      .then(() => process.exit(EXIT_BY_SIGNAL + constants.signals[name]));
  };

  stdin.setRawMode(true).on('data', onKeys).on('error', ignore);
  stdout.on('resize', onResize);
  for (const stream of [stdout, process.stderr]) stream.removeAllListeners('error').on('error', () => onGone('SIGHUP'));
  process.on('SIGHUP', onGone).on('SIGTERM', onGone);
  // The window may have changed since the terminal was made.
  onResize();
  try {
    await showOutput(terminal, left.signal);
    return terminal.exit;
  } catch (error) {
    await write(stdout, `${RESET_MODES}\r\n`);
    if (!left.signal.aborted) throw error;
    await Promise.race([typing.sent, new Promise((resolve) => setTimeout(resolve, HANG_UP_WAIT_MS))]);
    return undefined;
  } finally {
    stdin.off('data', onKeys).setRawMode(false).pause();
  }
}
