/** The calls, streams and tunnels that clients have open on one guest. Times are on the monotonic clock. */
export class Clients {
  readonly #open = new Set<{ clientId: string | undefined }>();
  /** Clients that a move cut off need time to come back. */
  #lastEndedAt = performance.now();

  /** Counts a call as open until the result is called. */
  add(clientId: string | undefined): () => void {
    const call = { clientId };
    this.#open.add(call);
    return () => {
      if (this.#open.delete(call)) this.#lastEndedAt = performance.now();
    };
  }

  /** Whether no call is open, apart from those of the client that is leaving, and none has ended in the last `quietMs`. */
  haveLeft(leaving: string | undefined, quietMs: number = 0): boolean {
    const isOther = ({ clientId }: { clientId: string | undefined }): boolean => !leaving || clientId !== leaving;
    return ![...this.#open].some(isOther) && performance.now() - this.#lastEndedAt >= quietMs;
  }
}
