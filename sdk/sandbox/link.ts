import { StateError, TorporError } from '../errors.ts';
import { type Call, type Route, randomKey } from '../http/call.ts';
import { type Listing, listing } from '../http/listing.ts';
import { sleep, until } from '../http/wait.ts';
import type { Transport } from '../transport.ts';
import type { CallOptions, Command, FollowOptions, SandboxInfo, SandboxStatus } from '../types.ts';

/** Nothing moves a sandbox on from these but a call, if anything. */
const DEAD_ENDS: readonly SandboxStatus[] = ['error', 'failed', 'destroyed'];

export interface WaitOptions extends CallOptions {
  /** Default 30 minutes. */
  timeoutMs?: number;
}

export function commandFields(command: Command): { cmd: string; args: string[] } {
  const [cmd, ...args] = typeof command === 'string' ? ['bash', '-c', command] : command;
  if (!cmd) throw new TorporError('invalid_request', 'A command needs a program to run.');
  return { cmd, args };
}

/** What the parts of one `Sandbox` share: its routes, and the newest that is known of it. */
export class Link {
  readonly transport: Transport;
  info: SandboxInfo;
  /** Tells this handle's streams from those of other clients. */
  readonly #clientId = randomKey();
  /** Each cuts short the rest between two looks of a `waitFor`. */
  readonly #resting = new Set<() => void>();

  constructor(transport: Transport, info: SandboxInfo) {
    this.transport = transport;
    this.info = info;
  }

  /** The call, with the sandbox's id as its first parameter. */
  about(call: Call): Call {
    return { ...call, clientId: this.#clientId, params: [this.info.id, ...(call.params ?? [])] };
  }

  async json<T>(route: Route, call: Call = {}): Promise<T> {
    const data = await this.transport.json<T>(route, this.about(call));
    // It may have woken the sandbox, and the echo of a key should not wait for the next look.
    if (!route.startsWith('GET')) for (const stir of this.#resting) stir();
    return data;
  }

  open(route: Route, call: Call): Promise<Response> {
    return this.transport.open(route, this.about({ ...call, long: true }));
  }

  remove(route: Route, call: Call): Promise<void> {
    return this.transport.remove(route, this.about(call));
  }

  list<T>(route: Route, call: Call): Listing<T> {
    return listing(this.transport, route, this.about(call));
  }

  /** Calls a route that answers with the sandbox, and keeps that. */
  async update(route: Route, call: Call): Promise<SandboxInfo> {
    this.info = await this.json(route, call);
    return this.info;
  }

  refresh(signal: AbortSignal | undefined): Promise<SandboxInfo> {
    return this.update('GET /v1/sandboxes/{id}', { signal });
  }

  async waitFor(wanted: readonly SandboxStatus[], options: WaitOptions): Promise<void> {
    const look = async (): Promise<true | undefined> => {
      const info = await this.refresh(options.signal);
      if (wanted.includes(info.status)) return true;
      if (DEAD_ENDS.includes(info.status)) throw new StateError(info);
      return undefined;
    };
    await until(`${this.info.name} to be ${wanted.join(' or ')}`, look, options, (ms, signal) =>
      this.#rest(ms, signal),
    );
  }

  #rest(ms: number, signal: AbortSignal | undefined): Promise<void> {
    return new Promise((stir, reject) => {
      this.#resting.add(stir);
      sleep(ms, signal)
        .then(stir, reject)
        .finally(() => this.#resting.delete(stir));
    });
  }

  /** Waits out one of the statuses in which the server is still at work. Throws if the work did not succeed. */
  async settle(between: readonly SandboxStatus[], signal: AbortSignal | undefined): Promise<void> {
    if (between.includes(this.info.status)) {
      const look = async (): Promise<true | undefined> =>
        !between.includes((await this.refresh(signal)).status) || undefined;
      await until(`${this.info.name}, which is ${this.info.status},`, look, { signal });
    }
    if (DEAD_ENDS.includes(this.info.status) || this.info.status === 'destroying') throw new StateError(this.info);
  }

  started(signal: AbortSignal | undefined): Promise<void> {
    return this.settle(['creating', 'forking', 'resuming'], signal);
  }

  async resume({ signal, json }: Call): Promise<void> {
    await this.update('POST /v1/sandboxes/{id}/resume', { signal, json, repeat: 'harmless' });
    await this.started(signal);
  }

  /** Returns once output can be followed again. Merely connecting would undo somebody's pause, so it looks first. */
  async reachable({ onPause = 'wait', onWait, signal }: FollowOptions): Promise<void> {
    const info = await this.refresh(signal);
    if (info.status === 'running') return;
    if (info.status === 'paused' || info.status === 'pausing') {
      if (onPause === 'throw') throw new StateError(info);
      if (onPause === 'resume') return this.resume({ signal });
      onWait?.();
    }
    await this.waitFor(['running'], { signal, timeoutMs: Number.POSITIVE_INFINITY });
  }
}
