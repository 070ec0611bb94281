import { connect, type Socket } from 'node:net';
import { TorporError } from '../../shared/errors.ts';
import {
  type Answer,
  type Call,
  type Greeting,
  isDead,
  RPC_VERSION,
  receive,
  send,
} from '../../shared/protocols/storage/rpc.ts';
import { scaled } from '../../shared/timeouts.ts';
import { SECOND_MS } from '../../shared/units.ts';

const GREETING_TIMEOUT_MS = scaled(5 * SECOND_MS);
const LIFE_CHECK_MS = 1 * SECOND_MS;

/** A socket to one storage server. It keeps this process alive only while a call is waiting. */
export class Connection {
  readonly pid: number;
  readonly closed: Promise<void>;
  readonly #socket: Socket;
  readonly #waiting = new Map<number, { resolve(result: unknown): void; reject(error: Error): void }>();
  #nextId = 1;

  private constructor(socket: Socket, pid: number) {
    this.pid = pid;
    this.#socket = socket.unref();
    this.closed = new Promise((resolve) => socket.once('close', () => resolve()));
    const lifeCheck = setInterval(() => {
      if (isDead(pid)) socket.destroy();
    }, LIFE_CHECK_MS).unref();
    socket.on('close', () => {
      clearInterval(lifeCheck);
      for (const { reject } of this.#waiting.values()) reject(lost());
      this.#waiting.clear();
    });
  }

  /** Gives `undefined` when no server answers there. */
  static open(path: string): Promise<Connection | undefined> {
    return new Promise((resolve, reject) => {
      const socket = connect(path).setTimeout(GREETING_TIMEOUT_MS, () => socket.destroy());
      let connection: Connection | undefined;
      socket.on('close', () => resolve(undefined));
      receive<Greeting & Answer>(socket, (message) => {
        if (connection) return connection.#settle(message);
        if (message.version !== RPC_VERSION) {
          const versions = `speaks version ${message.version}, and this host agent ${RPC_VERSION}`;
          reject(new TorporError('unavailable', `The running storage server ${versions}. Drain the host and stop it.`));
          return void socket.destroy();
        }
        connection = new Connection(socket.setTimeout(0), message.pid);
        resolve(connection);
      });
    });
  }

  get isOpen(): boolean {
    return !this.#socket.destroyed;
  }

  call(method: Call['method'], args: unknown[]): Promise<unknown> {
    if (!this.isOpen) return Promise.reject(lost());
    return new Promise((resolve, reject) => {
      const id = this.#nextId++;
      this.#waiting.set(id, { resolve, reject });
      // JSON would turn an argument that was left out into null.
      const given = args.slice(0, args.findLastIndex((argument) => argument !== undefined) + 1);
      send(this.#socket.ref(), { id, method, args: given });
    });
  }

  close(): void {
    this.#socket.destroy();
  }

  #settle({ id, result, error }: Answer): void {
    const waiting = this.#waiting.get(id);
    this.#waiting.delete(id);
    if (this.#waiting.size === 0) this.#socket.unref();
    if (error) waiting?.reject(new TorporError(error.code, error.message, error.details));
    else waiting?.resolve(result);
  }
}

function lost(): TorporError {
  return new TorporError('unavailable', 'The connection to the storage server was lost.');
}
