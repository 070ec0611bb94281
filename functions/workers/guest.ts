import type { IncomingMessage } from 'node:http';
import { json } from 'node:stream/consumers';
import { TorporError } from '../../shared/errors.ts';
import { errorIn } from '../../shared/http/answers.ts';
import type { Caller } from '../control/caller.ts';
import { reachGuest } from '../control/guest/reach-guest.ts';

/** A worker's calls into one sandbox, by the routes that users have. */
export class Guest {
  readonly id: string;
  readonly #caller: Caller;

  constructor(caller: Caller, id: string) {
    this.#caller = caller;
    this.id = id;
  }

  /** The host's answer to one of the guest routes. A refusal is thrown. */
  async send(method: string, route: string, body?: unknown): Promise<IncomingMessage> {
    const path = `/v1/sandboxes/${this.id}${route}`;
    const response = await reachGuest(this.#caller, this.id, { method, path, json: body });
    if (response.statusCode === 200) return response;
    throw (
      errorIn(await json(response)) ?? new TorporError('host_unreachable', `The host answered ${response.statusCode}.`)
    );
  }

  async call<T>(method: string, route: string, body?: unknown): Promise<T> {
    return ((await json(await this.send(method, route, body))) as { data: T }).data;
  }

  /** The same guest, with calls that also end when `signal` aborts. */
  until(signal: AbortSignal): Guest {
    return new Guest({ ...this.#caller, signal: AbortSignal.any([this.#caller.signal, signal]) }, this.id);
  }
}
