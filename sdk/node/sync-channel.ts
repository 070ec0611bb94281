// Reaches a sandbox through the public API: the peer is a managed process, and the connection a tunnel to its port.
// A silent tunnel is not activity, so a sync with nothing to do lets the sandbox pause.
import { readFile } from 'node:fs/promises';
import { createInterface } from 'node:readline';
import { type Duplex, Readable } from 'node:stream';
import { z } from 'zod';
import { messageOf } from '../../shared/errors.ts';
import { isDoomed } from '../../shared/lifecycle.ts';
import { programPath } from '../../shared/programs.ts';
import { scaled } from '../../shared/timeouts.ts';
import { KIB, MINUTE_MS } from '../../shared/units.ts';
import type { ExecResponse } from '../../shared/wire/exec.ts';
import type { ProcessDetails, ProcessFrame } from '../../shared/wire/processes.ts';
import type { SandboxView } from '../../shared/wire/sandboxes.ts';
import type { Channel } from '../../sync/engine.ts';
import { MARKER_DIR, type PeerSettings, type User } from '../../sync/protocol.ts';
import { misbehaved, Unreachable } from '../../sync/remote.ts';
import { SyncError } from '../../sync/types.ts';
import { bytesIn } from '../http/body.ts';

const TOOLS_DIR = '/run/torpor/tools';
const BUSYBOX = `${TOOLS_DIR}/bin/busybox`;
/** The peer's time goes to system calls, so compilers would cost more than they save. */
const NODE_FLAGS = ['--jitless', '--no-expose-wasm', '--single-threaded', '--v8-pool-size=1'];
/** The sandbox's own variables, such as `NODE_OPTIONS`, are not for this Node. */
const LAUNCH = `exec env -i UV_USE_IO_URING=0 ${BUSYBOX} chroot ${TOOLS_DIR} /bin/node ${NODE_FLAGS.join(' ')} --input-type=module - "$0" 3</`;
const START_WAIT_MS = scaled(2 * MINUTE_MS);
const START_OUTPUT_CHARS_MAX = 4 * KIB;

/** What sync needs of a client. `suffix` follows `/v1/sandboxes/{id}`, and a refusal is thrown with its `status`. */
export interface SyncSandbox {
  readonly id: string;
  call<T>(method: string, suffix: string, body?: unknown): Promise<T>;
  send(method: string, suffix: string, body?: unknown, signal?: AbortSignal): Promise<Response>;
  /** It has to end by itself if the other side vanishes, since an idle sync sends nothing. */
  tunnel(port: number): Promise<Duplex>;
}

const Address = z.object({ port: z.int().min(1).max(65535), token: z.string().max(128) });
type Address = z.infer<typeof Address>;

function parseAddress(line: string): Address {
  try {
    return Address.parse(JSON.parse(line));
  } catch {
    throw misbehaved('the peer did not say where it listens');
  }
}

function mayPass(error: unknown): boolean {
  const { status } = error as { status?: number };
  return (
    !(error instanceof SyncError) && (!status || (status >= 500 && status !== 501) || [408, 409, 429].includes(status))
  );
}

/** A call that may be held for a minute, while the sandbox wakes, must not hold up a stop. */
function unlessAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(signal.reason);
    if (signal.aborted) abort();
    signal.addEventListener('abort', abort);
    work.then(resolve, reject).finally(() => signal.removeEventListener('abort', abort));
  });
}

export class SandboxChannel implements Channel {
  readonly sandboxId: string;
  readonly #sandbox: SyncSandbox;
  /** A peer outlives a pause, so it is used again. */
  #peer: Address | undefined;

  constructor(sandbox: SyncSandbox) {
    this.sandboxId = sandbox.id;
    this.#sandbox = sandbox;
  }

  async connect(
    settings: Omit<PeerSettings, 'markerDir'>,
    signal: AbortSignal,
  ): Promise<{ stream: Duplex; token: string }> {
    const program = await readFile(programPath('sync-peer'));
    const open = async (): Promise<{ stream: Duplex; token: string }> => {
      this.#peer ??= await this.#start(
        program,
        { ...settings, markerDir: MARKER_DIR, onToolsDrive: true, user: await this.#defaultUser() },
        signal,
      );
      const { port, token } = this.#peer;
      const stream = await this.#sandbox.tunnel(port);
      if (signal.aborted) stream.destroy();
      return { stream, token };
    };
    try {
      return await unlessAborted(open(), signal);
    } catch (error) {
      signal.throwIfAborted();
      if (!mayPass(error)) throw error;
      if ((error as { code?: string }).code === 'guest_unreachable') this.forgetPeer();
      // It throws if the sandbox has gone for good.
      await this.isRunning(signal);
      throw new Unreachable(messageOf(error), { cause: error });
    }
  }

  forgetPeer(): void {
    this.#peer = undefined;
  }

  async isRunning(signal: AbortSignal): Promise<boolean> {
    const { status } = await unlessAborted(this.#sandbox.call<SandboxView>('GET', ''), signal).catch((error) => {
      throw mayPass(error) && !signal.aborted ? new Unreachable(messageOf(error), { cause: error }) : error;
    });
    if (!isDoomed(status)) return status === 'running';
    throw new SyncError('sandbox_gone', `The sync stopped, because the sandbox is ${status}.`);
  }

  /** The folder in which commands run. */
  async defaultFolder(): Promise<string> {
    const { stdout, error, exit_code } = await this.#run(['pwd']);
    if (exit_code === 0 && stdout.startsWith('/')) return stdout.replace(/\n$/, '');
    throw new SyncError(
      'peer_failed',
      `The sandbox's default folder cannot be used. ${error ?? 'Give an absolute path.'}`,
    );
  }

  /** If no command can start as that user, the sync can still repair the sandbox as root. */
  async #defaultUser(): Promise<User | undefined> {
    const { stdout } = await this.#run(['id'], '/');
    const [, uid, gid] = /^uid=(\d{1,10})\S* gid=(\d{1,10})/.exec(stdout) ?? [];
    return uid ? { uid: Number(uid), gid: Number(gid) } : undefined;
  }

  async #run(args: string[], cwd?: string): Promise<ExecResponse['result']> {
    const command = { cmd: BUSYBOX, args, cwd, timeout_ms: START_WAIT_MS };
    return (await this.#sandbox.call<ExecResponse>('POST', '/exec', command)).result;
  }

  async #start(program: Buffer, settings: PeerSettings, signal: AbortSignal): Promise<Address> {
    const command = { cmd: BUSYBOX, args: ['sh', '-c', LAUNCH, JSON.stringify(settings)], user: '0:0', cwd: '/' };
    const { process_id } = await this.#sandbox.call<ProcessDetails>('POST', '/processes', command);
    const path = `/processes/${process_id}`;
    const done = new AbortController();
    const timer = setTimeout(() => done.abort(new Error('The sync peer did not start in time.')), START_WAIT_MS);
    try {
      await this.#sandbox.call('POST', `${path}/input`, { data_base64: program.toString('base64') });
      await this.#sandbox.call('POST', `${path}/stdin/close`);
      const output = await this.#sandbox.send('GET', `${path}/connect`, undefined, done.signal);
      return await unlessAborted(addressIn(output), signal);
    } catch (error) {
      // It could wait for its program for ever. If this fails too, the sandbox is out of reach.
      this.#sandbox.call('DELETE', path).catch(() => {});
      throw error;
    } finally {
      clearTimeout(timer);
      done.abort();
    }
  }
}

async function addressIn(output: Response): Promise<Address> {
  if (!output.ok || !output.body) throw new Error(`The sync peer's output was refused with ${output.status}.`);
  const texts = { stdout: '', stderr: '', pty: '' };
  const input = Readable.from(bytesIn(output)).on('error', () => {});
  // An abort comes after the loop, when nothing else listens.
  for await (const line of createInterface({ input }).on('error', () => {})) {
    const frame: ProcessFrame = JSON.parse(line);
    if (frame.type === 'error') throw new Error(frame.error);
    if (frame.type === 'exit') {
      throw new SyncError(
        'peer_failed',
        `The sync could not start in the sandbox: ${texts.stderr.trim() || 'it was killed'}`,
      );
    }
    if (frame.type !== 'data') continue;
    texts[frame.stream] = `${texts[frame.stream]}${Buffer.from(frame.data_base64, 'base64')}`.slice(
      0,
      START_OUTPUT_CHARS_MAX,
    );
    if (texts.stdout.includes('\n')) return parseAddress(texts.stdout);
  }
  throw new Error("The sync peer's output broke off.");
}
