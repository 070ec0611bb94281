/** Records where the time of one operation goes. */
export class Stopwatch {
  readonly phases: Record<string, number> = {};
  #lapStartedAt = performance.now();

  /** Ends a phase, which began when the one before it ended. */
  lap(phase: string): void {
    const now = performance.now();
    this.phases[phase] = Math.round(((this.phases[phase] ?? 0) + now - this.#lapStartedAt) * 10) / 10;
    this.#lapStartedAt = now;
  }
}
