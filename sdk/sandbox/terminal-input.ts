// What reaches a terminal is always all that was typed up to some point, in order and once. A line with a piece missing
// can be another command, so after a key that may be lost nothing more is sent until the user has been told.
import { MIB, MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import { ConnectionError, TorporError } from '../errors.ts';
import { concatBytes, splitBytes } from '../http/bytes.ts';
import { randomKey } from '../http/call.ts';
import { transientKind } from '../http/retry.ts';
import { sleep } from '../http/wait.ts';
import { INPUT_MAX_BYTES, type Process } from './process.ts';

/** Long enough for a sandbox to wake. Keys that arrived much later would surprise whoever typed them. */
const DELAY_MAX_MS = 2 * MINUTE_MS;
const TRY_MAX_MS = 20 * SECOND_MS;
const RETRY_EVERY_MS = 500;
const WAITING_MAX_BYTES = 16 * MIB;
const CTRL_C = 0x03;

export type InputState = { is: 'flowing' | 'delayed' } | { is: 'stopped'; error: unknown };

/** Carries a person's keys to a terminal, through breaks in the network. */
export class TerminalInput {
  readonly #onState: (state: InputState) => void;
  #state: InputState = { is: 'flowing' };
  #terminal: Process | undefined;
  #waiting: Uint8Array[] = [];
  #waitingBytes = 0;
  #sent: Promise<void> = Promise.resolve();

  constructor(onState: (state: InputState) => void) {
    this.#onState = onState;
  }

  get state(): InputState {
    return this.#state;
  }

  /** Settles once all that has been typed has arrived or been given up. */
  get sent(): Promise<void> {
    return this.#sent;
  }

  /** Keys wait until this is called. They follow those of `earlier`, which typed into the same terminal. */
  attach(terminal: Process, earlier?: TerminalInput): void {
    this.#terminal = terminal;
    this.#sent = (earlier?.sent ?? this.#sent).then(() => {
      if (earlier?.state.is === 'stopped') this.#stop(earlier.state.error);
      return this.#sendWaiting();
    });
  }

  /** Once it has stopped it takes only Ctrl-C, which makes a shell drop the unfinished line. */
  type(keys: Uint8Array): void {
    if (keys.length === 1 && keys[0] === CTRL_C) this.carryOn();
    if (this.#state.is === 'stopped') return;
    this.#waiting.push(keys);
    this.#waitingBytes += keys.length;
    if (this.#waitingBytes > WAITING_MAX_BYTES) {
      this.#stop(new TorporError('too_large', `More than ${WAITING_MAX_BYTES / MIB} MiB of input was waiting.`));
    }
    this.#sent = this.#sent.then(() => this.#sendWaiting());
  }

  /** Takes keys again after a stop. */
  carryOn(): void {
    if (this.#state.is === 'stopped') this.#become({ is: 'flowing' });
  }

  #become(state: InputState): void {
    if (state.is === this.#state.is) return;
    this.#state = state;
    this.#onState(state);
  }

  #takeWaiting(): Uint8Array[] {
    this.#waitingBytes = 0;
    return this.#waiting.splice(0);
  }

  #stop(error: unknown): void {
    this.#takeWaiting();
    this.#become({ is: 'stopped', error });
  }

  async #sendWaiting(): Promise<void> {
    const terminal = this.#terminal;
    if (!terminal || this.#waitingBytes === 0) return;
    try {
      for (const piece of splitBytes(concatBytes(this.#takeWaiting()), INPUT_MAX_BYTES))
        await this.#send(terminal, piece);
    } catch (error) {
      this.#stop(error);
    }
  }

  async #send(terminal: Process, piece: Uint8Array): Promise<void> {
    const idempotencyKey = randomKey();
    // This clock runs on while a laptop sleeps.
    const deadline = Date.now() + DELAY_MAX_MS;
    for (;;) {
      const signal = AbortSignal.timeout(TRY_MAX_MS);
      try {
        await terminal.write(piece, { idempotencyKey, signal });
        if (this.#state.is === 'delayed') this.#become({ is: 'flowing' });
        return;
      } catch (cause) {
        const error = signal.aborted ? new ConnectionError('The terminal did not take its input.', { cause }) : cause;
        if (!transientKind(error)) throw error;
        if (this.#state.is === 'flowing') this.#become({ is: 'delayed' });
        await sleep(RETRY_EVERY_MS, undefined);
        if (Date.now() > deadline) throw error;
      }
    }
  }
}
