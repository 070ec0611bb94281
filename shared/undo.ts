import { log } from './log.ts';

/** Clean-up steps, registered as each resource is acquired. They run in reverse and carry on past a failure. */
export class Undo {
  #steps: (() => unknown)[] = [];

  add(step: () => unknown): void {
    this.#steps.push(step);
  }

  /** For work that runs beside other work. Its steps take this place in the order, whenever they are added. */
  part(): Undo {
    const part = new Undo();
    this.add(() => part.run());
    return part;
  }

  async run(): Promise<void> {
    for (const step of this.#steps.splice(0).reverse()) {
      try {
        await step();
      } catch (error) {
        log.warn('a clean-up step failed', { error });
      }
    }
  }

  /** Runs `work`, and unwinds what it registered only if it throws. */
  static async onFailure<T>(work: (undo: Undo) => Promise<T>): Promise<T> {
    const undo = new Undo();
    try {
      return await work(undo);
    } catch (error) {
      await undo.run();
      throw error;
    }
  }
}
