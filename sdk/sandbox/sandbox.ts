import type { SyncOptions, SyncReport } from '../../sync/types.ts';
import { StateError, TorporError, unlessMissing } from '../errors.ts';
import { asking, making, sending } from '../http/call.ts';
import type { Listing } from '../http/listing.ts';
import { until } from '../http/wait.ts';
import { loadNode } from '../load-node.ts';
import { Checkpoints, checkpointId, saved } from '../resources/checkpoints.ts';
import { Usages } from '../resources/usage.ts';
import type { Transport } from '../transport.ts';
import type * as types from '../types.ts';
import type { CallOptions, CheckpointInfo, Command, Disposal, SandboxInfo, SandboxStatus } from '../types.ts';
import { SandboxBuckets } from './buckets.ts';
import { Execution, runToEnd } from './execution.ts';
import { Files } from './files.ts';
import { Link, type WaitOptions } from './link.ts';
import { privateByDefault, SandboxNetwork } from './network.ts';
import type { Process } from './process.ts';
import { Processes, startProcess } from './processes.ts';
import { Token } from './token.ts';

const AWAKE: readonly SandboxStatus[] = ['creating', 'running', 'resuming'];

/** A handle on a sandbox that this call made, once it has started. Nobody could find a nameless one again. */
export async function handleOnceStarted(
  transport: Transport,
  info: SandboxInfo,
  { name, onDispose = name ? 'pause' : 'destroy', signal }: { name?: string } & types.HandleOptions & CallOptions,
): Promise<Sandbox> {
  const link = new Link(transport, info);
  await link.started(signal);
  return new Sandbox(link, onDispose, true);
}

/** One microVM. A lifecycle call returns when its outcome is there, and any other call wakes a paused sandbox. */
export class Sandbox implements AsyncDisposable {
  readonly id: string;
  readonly name: string;
  /** Whether the call that gave this handle made the sandbox, so that it is still to be set up. */
  readonly created: boolean;
  /** What the end of an `await using` block does. */
  onDispose: Disposal;
  readonly files: Files;
  readonly processes: Processes;
  readonly network: SandboxNetwork;
  readonly buckets: SandboxBuckets;
  readonly token: Token;
  readonly #link: Link;

  constructor(link: Link, onDispose: Disposal = 'pause', created = false) {
    this.#link = link;
    this.id = link.info.id;
    this.name = link.info.name;
    this.created = created;
    this.onDispose = onDispose;
    this.files = new Files(link);
    this.processes = new Processes(link);
    this.network = new SandboxNetwork(link);
    this.buckets = new SandboxBuckets(link);
    this.token = new Token(link);
  }

  /** As of the last lifecycle call or `refresh`. */
  get info(): SandboxInfo {
    return this.#link.info;
  }

  get status(): SandboxStatus {
    return this.#link.info.status;
  }

  refresh({ signal }: CallOptions = {}): Promise<SandboxInfo> {
    return this.#link.refresh(signal);
  }

  /** Runs a command to its end. Its failure is in the result, unless `check` is set. */
  exec(command: Command, options: types.ExecOptions = {}): Promise<types.ExecResult> {
    return runToEnd(this.#link, command, options);
  }

  /** Runs a command, and gives its output as it comes: `for await (const { text } of sandbox.stream('make'))`. */
  stream(command: Command, options: types.StreamOptions = {}): Execution {
    return new Execution(this.#link, command, options);
  }

  /** Opens a terminal, by default with a login shell. */
  terminal({ command, rows, cols, ...options }: types.TerminalOptions = {}): Promise<Process> {
    return startProcess(this.#link, command, { ...options, pty: { rows, cols } });
  }

  /** Keeps a local folder and one in the sandbox the same: `once`, or until `signal` aborts. Needs Node. */
  async sync(options: SyncOptions): Promise<SyncReport> {
    return (await loadNode('Sync')).sync(this.#link, options);
  }

  /** Changes labels, timers and previews. */
  update(options: types.UpdateOptions): Promise<SandboxInfo> {
    return this.#link.update('PATCH /v1/sandboxes/{id}', sending(privateByDefault(options)));
  }

  /**
   * Saves memory and disk to the bucket, and stops the meter. With `when_idle`, a sandbox that another client is using
   * runs on, and pauses by itself once that has finished.
   */
  async pause(options: { when_idle?: boolean } & CallOptions = {}): Promise<void> {
    const { signal, when_idle } = options;
    const call = { signal, json: when_idle ? { when_idle } : undefined, repeat: 'harmless' } as const;
    const answer = await this.#link.update('POST /v1/sandboxes/{id}/pause', call);
    await this.#link.settle(['pausing'], signal);
    // One that somebody has woken since runs too, and may have a `reason` about something else.
    const wasWoken = answer.status !== 'pausing' || this.info.last_resumed_at !== answer.last_resumed_at;
    if (this.status === 'running' && this.info.reason && !wasWoken) throw new StateError(this.info);
  }

  resume(options: types.ResumeOptions = {}): Promise<void> {
    return this.#link.resume(sending(options));
  }

  /** Boots the same disk afresh. Processes end. */
  async reboot({ signal }: CallOptions = {}): Promise<void> {
    await this.#link.update('POST /v1/sandboxes/{id}/reboot', { signal });
    await this.#link.started(signal);
  }

  /** Grows the disk and its file system. A sandbox that is not running has the space when it next is. */
  async resize(options: { disk_mib: types.DiskSizeMib } & CallOptions): Promise<void> {
    await this.#link.json('POST /v1/sandboxes/{id}/resize', sending(options));
    const isOver = async (): Promise<true | undefined> => {
      const { status, disk_resize } = await this.refresh(options);
      if (disk_resize === 'failed') throw new TorporError('guest_unreachable', this.info.reason ?? '');
      return !disk_resize || !AWAKE.includes(status) || undefined;
    };
    await until(`the disk of ${this.name} to grow`, isOver, options);
  }

  /** For good. Its checkpoints and forks stay. */
  async destroy({ signal }: CallOptions = {}): Promise<void> {
    await this.#link.json('DELETE /v1/sandboxes/{id}', { signal });
    await this.#link.waitFor(['destroyed', 'failed'], { signal });
  }

  /** Throws a `StateError` if the sandbox ends, or falls into `error`, first. */
  waitFor(status: SandboxStatus | readonly SandboxStatus[], options: WaitOptions = {}): Promise<void> {
    return this.#link.waitFor([status].flat(), options);
  }

  /** A copy with the same memory, processes and disk. This one carries on. */
  async fork({ onDispose, ...options }: types.ForkOptions = {}): Promise<Sandbox> {
    const info = await this.#link.json<SandboxInfo>('POST /v1/sandboxes/{id}/fork', making(privateByDefault(options)));
    return handleOnceStarted(this.#link.transport, info, { ...options, onDispose });
  }

  /** Up to 100 copies of one moment: all of them, or none. `await using` on the array disposes of each. */
  async forkMany(count: number, options: Omit<types.ForkOptions, 'name'> = {}): Promise<Sandbox[] & AsyncDisposable> {
    const { onDispose = 'destroy', ...fields } = privateByDefault(options);
    const infos = await this.#link.json<SandboxInfo[]>('POST /v1/sandboxes/{id}/forks', making({ ...fields, count }));
    const links = infos.map((info) => new Link(this.#link.transport, info));
    const forks = links.map((link) => new Sandbox(link, onDispose, true));
    try {
      // They start together, so waiting for them in turn takes no longer.
      for (const link of links) await link.started(options.signal);
    } catch (error) {
      await Promise.allSettled(forks.map((fork) => fork.destroy()));
      throw error;
    }
    const dispose = async (): Promise<void> => {
      const outcomes = await Promise.allSettled(forks.map((fork) => fork[Symbol.asyncDispose]()));
      for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason;
    };
    return Object.defineProperty([...forks], Symbol.asyncDispose, { value: dispose }) as Sandbox[] & AsyncDisposable;
  }

  /** Saves this moment, to roll back to or to start other sandboxes from. */
  async checkpoint(options: types.CheckpointOptions = {}): Promise<CheckpointInfo> {
    const begun = await this.#link.json<CheckpointInfo>('POST /v1/sandboxes/{id}/snapshots', making(options));
    return saved(this.#link.transport, begun, options.signal);
  }

  /** Newest first. */
  checkpoints({ signal }: CallOptions = {}): Listing<CheckpointInfo> {
    return new Checkpoints(this.#link.transport).list({ sandbox_id: this.id, signal });
  }

  /** Goes back to a checkpoint of its family, in place. Rolling back to `undo_snapshot_id` undoes that. */
  async rollback(to: string | CheckpointInfo, options: types.MakeOptions = {}): Promise<{ undo_snapshot_id: string }> {
    const { signal } = options;
    const ref = typeof to === 'string' ? to : to.id;
    const { transport } = this.#link;
    const own = await checkpointId(transport, ref, { sandbox_id: this.id, signal }).catch(unlessMissing);
    const snapshot_id = own ?? (await checkpointId(transport, ref, { signal }));
    const { undo_snapshot_id, ...info } = await this.#link.json<SandboxInfo & { undo_snapshot_id: string }>(
      'POST /v1/sandboxes/{id}/rollback',
      making({ ...options, snapshot_id }),
    );
    this.#link.info = info;
    await this.#link.started(signal).catch((error: unknown) => {
      if (error instanceof StateError) error.message += ` The state from before this call is ${undo_snapshot_id}.`;
      throw error;
    });
    return { undo_snapshot_id };
  }

  /** The audit trail, oldest first. */
  events(filter: types.EventFilter = {}): Listing<types.AuditEvent> {
    return this.#link.list('GET /v1/sandboxes/{id}/events', asking(filter));
  }

  usage(options: Omit<types.UsageOptions, 'sandbox_id'> = {}): Promise<types.Usage> {
    return new Usages(this.#link.transport).get({ ...options, sandbox_id: this.id });
  }

  /** Its use of CPU and memory now. */
  metrics({ signal }: CallOptions = {}): Promise<types.SandboxMetrics> {
    return this.#link.json('GET /v1/sandboxes/{id}/metrics', { signal });
  }

  /** The same over the last hour. */
  metricsSeries({ signal }: CallOptions = {}): Promise<types.SandboxSeries> {
    return this.#link.json('GET /v1/sandboxes/{id}/metrics/timeseries', { signal });
  }

  toJSON(): SandboxInfo {
    return this.info;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.onDispose === 'keep') return;
    if (this.onDispose === 'destroy') return this.destroy();
    // One that has ended, or is in error, has nothing to pause.
    if ([...AWAKE, 'pausing'].includes((await this.refresh()).status)) await this.pause({ when_idle: true });
  }
}
