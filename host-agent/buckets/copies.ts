import { setMaxListeners } from 'node:events';
import { TorporError } from '../../shared/errors.ts';
import type { CopyOrder } from '../../shared/protocols/host/calls.ts';
import type { CopyResult } from '../../shared/protocols/host/frames.ts';
import { type Admitted, ownerOf } from '../http/admitted.ts';
import { BucketClient, type ClientServices } from './bucket-client.ts';
import { Copy } from './copy.ts';
import { copyIn } from './copy-in.ts';
import { copyOut } from './copy-out.ts';

/** With the files and parts that each has under way, this bounds the host's memory for one sandbox. */
const COPIES_MAX = 2;

/** A sandbox's one-shot copies. The host moves the bytes between the store and the guest agent, with no mount. */
export class Copies {
  readonly #host: ClientServices;
  #underWay = 0;

  constructor(host: ClientServices) {
    this.#host = host;
  }

  /** `progress` is updated as the copy runs. `done` rejects with a `TorporError`. */
  begin(call: Admitted, order: CopyOrder): { progress: CopyResult; done: Promise<CopyResult> } {
    if (this.#underWay >= COPIES_MAX) {
      throw new TorporError('too_many_requests', `A sandbox may have ${COPIES_MAX} copies under way.`);
    }
    const { access, item, record } = call;
    const { direction, prefix, path } = order;
    const signal = AbortSignal.any([call.signal, access.ended]);
    setMaxListeners(0, signal);
    const client = new BucketClient(this.#host, item.account_id, order);
    const copy = new Copy(access.guest, client, signal, ownerOf(call));
    const run = async (): Promise<CopyResult> => {
      const release = access.hold();
      let outcome = 'done';
      this.#underWay++;
      try {
        await client.probe(prefix);
        await (direction === 'in' ? copyIn : copyOut)(copy, prefix, path);
        return copy.result;
      } catch (error) {
        const failure = copy.failure(error);
        outcome = `failed: ${failure.message}`;
        throw failure;
      } finally {
        this.#underWay--;
        release();
        client.close();
        const { bytes } = copy.result;
        record({ type: 'transfer', direction: direction === 'in' ? 'upload' : 'download', path, bytes, outcome });
      }
    };
    return { progress: copy.result, done: run() };
  }
}
