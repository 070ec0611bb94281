// A durable step is a write to the table, the queue or the bucket. Steps are found by listening to the proxies, so no
// list of them is kept anywhere.
import { once } from 'node:events';
import type { Cluster } from '../support/faults/cluster.ts';
import { type Answer, addToAll, type Call, type Forward } from '../support/faults/proxy.ts';

export interface Step {
  /** Who takes it. The storage server's uploads count as its agent's. */
  part: 'API' | 'agent';
  /** Such as `PutItem SANDBOX/SANDBOX pausing, 2`: the second write of that kind. */
  name: string;
}

export interface Trap extends Step {
  side: 'before' | 'after';
}

/** What is written for a sandbox whether or not anything is being done to it. */
const BACKGROUND = /^(SAMPLES#|EVENTS#\S+ (COUNTER|EVENT#ACTION))/;
const REASSURE_EVERY_MS = 500;
const ID = /[0-9a-z]{26}/g;

function kindOf({ service, operation, input, url }: Call): string | undefined {
  if (service === 'sqs') return operation;
  if (service === 's3') return `${operation} ${/\/(packs|manifests)\//.exec(url)?.[1]}`;
  const { pk, sk, status } = input.Item ?? input.Key;
  if (BACKGROUND.test(`${pk.S} ${sk.S}`)) return undefined;
  const family = (key: string): string => /^[A-Z]*/.exec(key)[0];
  return [`${operation} ${family(pk.S)}/${family(sk.S)}`, status?.S].join(' ').trim();
}

class Follower {
  readonly steps: Step[] = [];
  readonly trap: Trap | undefined;
  isCaught = false;
  readonly #counts = new Map<string, number>();

  constructor(trap?: Trap) {
    this.trap = trap;
  }

  /** Once the trap has closed, the part is as good as dead for this sandbox: nothing that it sends gets through. */
  async pass(call: Call, forward: Forward, killed: Promise<unknown>): Promise<Answer | undefined> {
    const [part, kind] = [call.client === 'edge' ? 'API' : 'agent', kindOf(call)] as const;
    const never = (): Promise<undefined> => {
      // A client that timed out would take the service for down, and fail the calls of the other sandboxes too.
      const timer = setInterval(call.reassure, REASSURE_EVERY_MS);
      return killed.then(() => void clearInterval(timer));
    };
    if (this.isCaught && this.trap.part === part) return never();
    if (!kind) return forward(call);

    const count = (by: number): number => {
      this.#counts.set(part + kind, (this.#counts.get(part + kind) ?? 0) + by);
      return this.#counts.get(part + kind);
    };
    const name = `${kind}, ${count(1)}`;
    const closes = (side: Trap['side']): boolean => {
      const isTrap = this.trap?.part === part && this.trap.name === name && this.trap.side === side;
      this.isCaught ||= isTrap;
      return isTrap;
    };
    if (closes('before')) return never();
    const answer = await forward(call);
    // A write that lost a race changed nothing, and will be sent again.
    if (!answer || answer.status >= 400) count(-1);
    else if (closes('after')) return never();
    // How many packs a snapshot has depends on the guest.
    else if (call.service !== 's3' || name.endsWith(', 1')) this.steps.push({ part, name });
    return answer;
  }
}

/** Follows several sandboxes at once, so that one kill can meet each of them at another step. */
export class StepListener {
  /** By the id of a reservation or snapshot, the sandbox whose item has named it. Some writes name nothing else. */
  readonly #owners = new Map<string, string>();
  readonly #followers = new Map<string, Follower>();
  #round = new AbortController();
  #killed = once(this.#round.signal, 'abort');

  constructor(cluster: Cluster) {
    const proxies = cluster.proxies().filter(({ client }) => client !== 'workers');
    addToAll(proxies, (call, forward) => {
      const follower = call.isWrite ? this.#followers.get(this.#sandboxOf(call)) : undefined;
      return follower ? follower.pass(call, forward, this.#killed) : forward(call);
    });
  }

  follow(sandboxId: string, trap?: Trap): Follower {
    return this.#followers.set(sandboxId, new Follower(trap)).get(sandboxId);
  }

  /** Follows nobody any more, and breaks the connections of the calls that were caught. */
  release(): void {
    this.#followers.clear();
    this.#round.abort();
    this.#round = new AbortController();
    this.#killed = once(this.#round.signal, 'abort');
  }

  #sandboxOf({ service, url, body, input }: Call): string | undefined {
    const item = input?.Item;
    if (item?.sk.S === 'SANDBOX') {
      const named = JSON.stringify([item.owner?.M.reservation_id, item.held.L.at(-1)?.S.split('/')[1]]);
      for (const id of named.match(ID) ?? []) this.#owners.set(id, item.id.S);
      return item.id.S;
    }
    const text = service === 's3' ? url : body.toString();
    const candidates = [...this.#followers.keys()].filter((id) => text.includes(id));
    return (
      candidates[0] ??
      text
        .match(ID)
        ?.map((id) => this.#owners.get(id))
        .findLast(Boolean)
    );
  }
}
