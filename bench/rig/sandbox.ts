import assert from 'node:assert';
import type { Transport } from '../../sdk/transport.ts';
import { poll } from '../../shared/async.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import type { ExecResponse } from '../../shared/wire/exec.ts';
import type { SandboxView } from '../../shared/wire/sandboxes.ts';

export const SHAPE = { id: 's-1vcpu-1gb', vcpu: 1, memMib: 1024 };
const STEP_TIMEOUT_MS = 10 * MINUTE_MS;
const FILE_WAIT_SECONDS = 120;

export interface Command {
  cmd: string;
  args: string[];
}

/** A small file that no rehearsal of Torpor's reads. */
export const FIRST_COMMAND: Command = { cmd: 'cat', args: ['/etc/debian_version'] };

export function script(text: string): Command {
  return { cmd: 'bash', args: ['-ec', text] };
}

/** One sandbox, through the public API. Each call returns when its outcome is there. */
export class Sandbox {
  readonly #api: Transport;
  /** As of the last call. */
  view: SandboxView;

  constructor(api: Transport, view: SandboxView) {
    this.#api = api;
    this.view = view;
  }

  static async create(api: Transport, fields: object): Promise<Sandbox> {
    const view = await api.call<SandboxView>('POST', '/v1/sandboxes', { shape: SHAPE.id, ...fields });
    return new Sandbox(api, view).reach('running');
  }

  get id(): string {
    return this.view.id;
  }

  async refresh(): Promise<SandboxView> {
    this.view = await this.#call('GET', '');
    return this.view;
  }

  async reach(status: SandboxView['status']): Promise<this> {
    const check = async (): Promise<true | undefined> => {
      if (this.view.status !== status) await this.refresh();
      if (this.view.status === 'error' || this.view.status === 'failed') throw new Error(this.view.reason);
      return this.view.status === status || undefined;
    };
    assert(await poll(check, { timeoutMs: STEP_TIMEOUT_MS }), `${this.id} did not become ${status}.`);
    return this;
  }

  async pause(): Promise<this> {
    this.view = await this.#call('POST', '/pause');
    return this.reach('paused');
  }

  async resume(host_id: string): Promise<this> {
    this.view = await this.#call('POST', '/resume', { host_id });
    return this.reach('running');
  }

  async destroy(): Promise<void> {
    await this.#call('DELETE', '');
    await this.refresh();
    await this.reach('destroyed');
  }

  async forks(count: number, fields: { start_paused?: boolean; host_id?: string }): Promise<Sandbox[]> {
    const views = await this.#call<SandboxView[]>('POST', '/forks', { count, ...fields });
    const status = fields.start_paused ? 'paused' : 'running';
    return Promise.all(views.map((view) => new Sandbox(this.#api, view).reach(status)));
  }

  /** A paused sandbox on the same snapshot. */
  async copy(): Promise<Sandbox> {
    return (await this.forks(1, { start_paused: true }))[0] as Sandbox;
  }

  /** The output of a command that has to succeed. */
  async exec(command: Command): Promise<string> {
    const { result } = await this.#call<ExecResponse>('POST', '/exec', command);
    assert.equal(result.exit_code, 0, `${command.cmd} gave ${JSON.stringify(result)}`);
    return result.stdout;
  }

  async spawn(command: Command): Promise<void> {
    await this.#call('POST', '/processes', command);
  }

  async waitForFile(path: string): Promise<void> {
    const wait = `until [ -e ${path} ]; do sleep 0.5; done`;
    await this.exec({ cmd: 'timeout', args: [`${FILE_WAIT_SECONDS}`, 'bash', '-c', wait] });
  }

  #call<T = SandboxView>(method: string, suffix: string, body?: object): Promise<T> {
    return this.#api.call(method, `/v1/sandboxes/${this.id}${suffix}`, body);
  }
}
