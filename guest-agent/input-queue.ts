import { TorporError } from '../shared/errors.ts';
import { INPUT_WAIT_MS, STDIN_MAX_BYTES } from '../shared/protocols/guest/protocol.ts';
import { KIB } from '../shared/units.ts';
import { Condition } from './condition.ts';
import { CLOSED, writeSome } from './syscalls.ts';
import { Watch, WRITABLE } from './watch.ts';

/** With this much unread, further input waits. */
const BACKLOG_BYTES = 256 * KIB;
const BACKLOG_PIECES = 1024;
const ALL_QUEUES_MAX_BYTES = STDIN_MAX_BYTES;

let allQueuesBytes = 0;

export function requireInputRoom(bytes: number): void {
  if (allQueuesBytes + bytes > ALL_QUEUES_MAX_BYTES) {
    throw new TorporError('too_many_requests', "This sandbox's processes have too much input that they have not read.");
  }
}

/** Buffers input for a process's stdin or terminal. */
export class InputQueue {
  readonly #watch: Watch;
  readonly #changed = new Condition();
  #pieces: Buffer[] = [];
  #bytes = 0;
  #seq = 0;
  #ending = false;

  constructor(fd: number) {
    this.#watch = new Watch(fd, () => this.#flush());
  }

  get open(): boolean {
    return !this.#ending;
  }

  /** Takes all of `data` or none, and gives its sequence number. */
  async write(data: Buffer): Promise<number> {
    const hasRoom = (): boolean => this.#bytes < BACKLOG_BYTES && this.#pieces.length < BACKLOG_PIECES;
    if (!(await this.#changed.until(() => this.#ending || hasRoom(), INPUT_WAIT_MS))) {
      throw new TorporError('too_many_requests', 'The process is not reading its input.');
    }
    if (this.#ending) throw new TorporError('conflict', "The process's input is closed.");
    requireInputRoom(data.length);
    this.#push(data);
    return ++this.#seq;
  }

  /** Closes once the process has taken everything, `last` included. */
  end(last?: Buffer): void {
    this.#ending = true;
    this.#push(last);
  }

  /** Closes now. */
  destroy(): void {
    this.#ending = true;
    this.#pieces = [];
    this.#count(-this.#bytes);
    this.#watch.close();
    this.#changed.notify();
  }

  #push(data: Buffer | undefined): void {
    if (data?.length && !this.#watch.closed) {
      this.#pieces.push(data);
      this.#count(data.length);
    }
    this.#flush();
  }

  #count(bytes: number): void {
    this.#bytes += bytes;
    allQueuesBytes += bytes;
  }

  #flush(): void {
    let count = 0;
    for (let next = this.#pieces[0]; next; next = this.#pieces[0]) {
      count = writeSome(this.#watch.fd, next);
      if (count < 0) break;
      this.#count(-count);
      if (count < next.length) this.#pieces[0] = next.subarray(count);
      else this.#pieces.shift();
    }
    if (count === CLOSED || (this.#ending && this.#bytes === 0)) this.destroy();
    this.#watch.want(this.#bytes > 0 ? WRITABLE : 0);
    this.#changed.notify();
  }
}
