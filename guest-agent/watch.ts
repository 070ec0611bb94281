// Readiness of descriptors. One epoll set holds them all, and Node's loop watches that: its own watchers give up on a
// descriptor at the first error condition, which is routine for pipes and terminals.
import koffi from 'koffi';
import { checked, close, libc, O_CLOEXEC } from './syscalls.ts';

export const READABLE = 1;
export const WRITABLE = 4;

const [ADD, DELETE, MODIFY] = [1, 2, 3];
const EVENTS_MAX = 32;
/** `struct epoll_event` is packed: a word of flags, and two of our own. */
const EVENT_WORDS = 3;

const epollControl = libc.func('int epoll_ctl(int epoll, int operation, int fd, void *event)');
const epollWait = libc.func('int epoll_wait(int epoll, void *events, int count, int timeout)');
const epoll = checked('epoll_create1', libc.func('int epoll_create1(int flags)')(O_CLOEXEC));
const change = new Int32Array(EVENT_WORDS);
const ready = new Int32Array(EVENT_WORDS * EVENTS_MAX);
const watches = new Map<number, Watch>();

/** Owns a non-blocking descriptor. `onReady` may be called when there is nothing to do after all. */
export class Watch {
  readonly fd: number;
  readonly onReady: () => void;
  #events = 0;
  #closed = false;

  constructor(fd: number, onReady: () => void) {
    this.fd = fd;
    this.onReady = onReady;
  }

  get closed(): boolean {
    return this.#closed;
  }

  /** `READABLE`, `WRITABLE`, or 0 for nothing at all, not even a hang-up. */
  want(events: number): void {
    if (events === this.#events || this.#closed) return;
    change[0] = events;
    change[1] = this.fd;
    checked('epoll_ctl', epollControl(epoll, events === 0 ? DELETE : this.#events ? MODIFY : ADD, this.fd, change));
    this.#events = events;
    if (events === 0) watches.delete(this.fd);
    else watches.set(this.fd, this);
  }

  close(): void {
    if (this.#closed) return;
    this.want(0);
    this.#closed = true;
    close(this.fd);
  }
}

const loopHandle = koffi.node.poll(epoll, { readable: true }, () => {
  const count = epollWait(epoll, ready, EVENTS_MAX, 0);
  for (let index = 0; index < count; index++) watches.get(ready[index * EVENT_WORDS + 1] as number)?.onReady();
});
// A handle that is collected stops watching, and a module's variable alone does not keep it alive.
process.once('exit', () => loopHandle.close());
