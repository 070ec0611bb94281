// What a model can reach: one sandbox, found again by name in each conversation, and the forks made of it here. The key
// reaches the whole account, and a model does what any text tells it, so no tool takes a sandbox from elsewhere.

import { type CreateOptions, type Sandbox, StateError, type Torpor } from '../../sdk/index.ts';
import { isEndingOrEnded } from '../../shared/lifecycle.ts';
import { Serial } from '../../shared/serial.ts';

export const FORKS_MAX = 8;
/** On each fork, with the id of the main sandbox. */
const FORK_LABEL = 'mcp-fork-of';

export class Workspace {
  readonly #connect: () => Torpor;
  readonly #name: string;
  readonly #settings: CreateOptions;
  readonly #turns = new Serial();

  /** Nothing is asked until the first tool call, so a client can start before Torpor does. */
  constructor(connect: () => Torpor, name: string, settings: CreateOptions) {
    this.#connect = connect;
    this.#name = name;
    this.#settings = settings;
  }

  /** The main sandbox, made if need be, or one of its forks. It is not woken. */
  async find(name: string | undefined, signal: AbortSignal): Promise<Sandbox> {
    const { sandboxes } = this.#connect();
    const main =
      (await sandboxes.find(this.#name, { signal })) ??
      (await sandboxes.getOrCreate(this.#name, { ...this.#settings, signal }));
    if (!name || name === main.name) return main;
    const fork = await sandboxes.find(name, { signal });
    if (fork?.info.labels?.[FORK_LABEL] === main.id) return fork;
    throw new Error(`There is no fork "${name}". list_sandboxes names them.`);
  }

  async awake(name: string | undefined, signal: AbortSignal): Promise<Sandbox> {
    const sandbox = await this.find(name, signal);
    if (sandbox.status === 'error') {
      const advice = `Roll back to a checkpoint, or ask the user to run \`torpor resume ${sandbox.name}\`.`;
      throw new Error(`${new StateError(sandbox.info).message} ${advice}`);
    }
    if (sandbox.status !== 'running') await sandbox.resume({ signal });
    return sandbox;
  }

  /** The main sandbox, and then its living forks, oldest first. */
  async all(signal: AbortSignal): Promise<[Sandbox, ...Sandbox[]]> {
    const main = await this.find(undefined, signal);
    const forks = await this.#connect()
      .sandboxes.list({ labels: { [FORK_LABEL]: main.id }, signal })
      .all();
    return [main, ...forks.filter(({ status }) => !isEndingOrEnded(status)).reverse()];
  }

  /** One at a time, so that calls made together cannot all pass the limit. */
  fork(name: string | undefined, count: number, signal: AbortSignal): Promise<Sandbox[]> {
    return this.#turns.run(async () => {
      const [main, ...forks] = await this.all(signal);
      if (forks.length + count > FORKS_MAX) {
        throw new Error(`There are ${forks.length} forks, and may be ${FORKS_MAX}. Destroy some with destroy_fork.`);
      }
      return (await this.find(name, signal)).forkMany(count, { labels: { [FORK_LABEL]: main.id }, signal });
    });
  }

  /** The newest ready checkpoint of that name or id: of `target` if it has one, and else of the others. */
  async checkpointId(ref: string, target: Sandbox, signal: AbortSignal): Promise<string> {
    const lists = await Promise.all((await this.all(signal)).map((sandbox) => sandbox.checkpoints({ signal }).all()));
    const found = lists.flat().filter(({ id, name, status }) => status === 'ready' && (id === ref || name === ref));
    const own = found.find(({ sandbox_id }) => sandbox_id === target.id);
    if (!own && new Set(found.map(({ sandbox_id }) => sandbox_id)).size > 1) {
      throw new Error(`Several sandboxes have a checkpoint "${ref}". Give its id.`);
    }
    const chosen = own ?? found[0];
    if (!chosen) throw new Error(`There is no checkpoint "${ref}". list_sandboxes names them.`);
    return chosen.id;
  }
}
