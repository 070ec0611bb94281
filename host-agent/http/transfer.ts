import { messageOf } from '../../shared/errors.ts';
import type { Admitted } from './admitted.ts';

type Transfer = { direction: 'upload' | 'download'; path: string };

interface WatchedTransfer {
  count<T extends Uint8Array>(bytes: AsyncIterable<T>): AsyncGenerator<T>;
  /** Only the first call counts. */
  end(error?: unknown): void;
  /** Ends it and throws the error on. */
  fail(error: unknown): never;
}

/** The guest counts as busy until the transfer ends, and the audit trail is told how that went. */
export function watchTransfer(call: Admitted, transfer: Transfer): WatchedTransfer {
  const release = call.access.hold();
  let bytes = 0;
  let ended = false;
  const end = (error?: unknown): void => {
    if (ended) return;
    ended = true;
    release();
    call.record({ type: 'transfer', ...transfer, bytes, outcome: error ? `failed: ${messageOf(error)}` : 'done' });
  };
  if (call.signal.aborted) end('the client left');
  call.signal.addEventListener('abort', () => end('the client left'));
  return {
    end,
    fail(error) {
      end(error);
      throw error;
    },
    async *count(source) {
      for await (const chunk of source) {
        bytes += chunk.length;
        yield chunk;
      }
    },
  };
}
