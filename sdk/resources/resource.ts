import type { Transport } from '../transport.ts';

/** A group of calls on the client, such as `torpor.sandboxes`. */
export abstract class Resource {
  readonly #transport: Transport;

  constructor(transport: Transport) {
    this.#transport = transport;
  }

  protected get transport(): Transport {
    return this.#transport;
  }
}
