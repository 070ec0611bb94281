import { Retries } from './retry.ts';

/**
 * The limit for reconnects in a row that bring no frame. With their backoff they outlast the restart of a server or a
 * host agent.
 */
const RECONNECTS_MAX = 10;

/** Runs `connect` again whenever its connection breaks. It keeps its own place, and calls `alive` on each frame. */
export async function* reconnecting<T, End>(
  signal: AbortSignal | undefined,
  connect: (alive: () => void) => AsyncGenerator<T, End>,
): AsyncGenerator<T, End> {
  let retries: Retries | undefined;
  const alive = (): void => {
    retries = undefined;
  };
  for (;;) {
    try {
      return yield* connect(alive);
    } catch (error) {
      retries ??= new Retries(RECONNECTS_MAX);
      await retries.waitAfter(error, signal);
    }
  }
}
