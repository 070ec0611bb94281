// The embedded queue and bucket: fauxqs on SQLite. This reaches into fauxqs, so its minor version is pinned.
import { subscribe } from 'node:diagnostics_channel';
import { EventEmitter, once } from 'node:events';
import type { ServerResponse } from 'node:http';
import { createRequire, isBuiltin, register } from 'node:module';
import { join } from 'node:path';
import { log } from '../../shared/log.ts';
import { KIB, MINUTE_MS, SECOND_MS } from '../../shared/units.ts';
import { SQLITE_FILE } from './embedded.ts';
import { type Database, type DatabaseClass, keepShrinking, makeShrinkable } from './sqlite-file.ts';

const require = createRequire(import.meta.url);

/** SQLite searches its list of free pages for each page that it cuts off, and large pages keep the bucket's short. */
const PAGE_BYTES = { sqs: 4 * KIB, s3: 64 * KIB };
const EXPIRE_EVERY_MS = MINUTE_MS;
const TICK_EVERY_MS = 20;
/** What a queue has that was made without a retention period. */
const DEFAULT_RETENTION_SECONDS = 345_600;

interface Queue {
  attributes: Record<string, string>;
  /** Those that are waiting to be received. */
  messages: { messageId: string; sentTimestamp: number }[];
  /** Moves messages whose delay or visibility timeout is over to `messages`. */
  processTimers(): void;
  inflightMessages: Map<string, unknown>;
  delayedMessages: unknown[];
  fifoDelayed: Map<string, unknown>;
  /** The long polls that are open. */
  pollWaiters: unknown[];
  pollTimer: NodeJS.Timeout | undefined;
  startPollTimerIfNeeded(): void;
  enqueue(...args: unknown[]): unknown;
  dequeue(...args: unknown[]): unknown;
}

interface QueueStore {
  allQueues(): Iterable<Queue>;
}

interface Persistence {
  db: Database;
  load(queues: QueueStore, ...otherStores: unknown[]): void;
  transaction(work: () => void): void;
  deleteMessage(messageId: string): void;
}

/** Node 20 has no `node:sqlite`. `libsql` has the same calls and the same file format. */
function provideSqlite(): DatabaseClass {
  if (isBuiltin('node:sqlite')) return require('node:sqlite').DatabaseSync;
  const moduleUrl = (source: string): string => `data:text/javascript,${encodeURIComponent(source)}`;
  const sqlite = moduleUrl(`
    import { createRequire } from 'node:module';
    export const DatabaseSync = createRequire(${JSON.stringify(import.meta.url)})('libsql');`);
  register(
    moduleUrl(`export const resolve = (name, context, next) =>
      name === 'node:sqlite' ? { url: ${JSON.stringify(sqlite)}, shortCircuit: true } : next(name, context);`),
  );
  return require('libsql');
}

/**
 * fauxqs accepts a retention period and ignores it, so dead letters and the messages of a host that is gone would pile
 * up. Queues without one of their own keep everything: they hold users' events, which have to outlast a stopped stack.
 */
function expireMessages(queues: QueueStore, persistence: Persistence): void {
  for (const queue of queues.allQueues()) {
    const retentionSeconds = Number(queue.attributes.MessageRetentionPeriod);
    if (retentionSeconds === DEFAULT_RETENTION_SECONDS) continue;
    queue.processTimers();
    const oldestKept = Date.now() - retentionSeconds * SECOND_MS;
    const expired = queue.messages.filter(({ sentTimestamp }) => sentTimestamp < oldestKept);
    if (expired.length === 0) continue;
    persistence.transaction(() => {
      for (const { messageId } of expired) persistence.deleteMessage(messageId);
    });
    queue.messages = queue.messages.filter(({ sentTimestamp }) => sentTimestamp >= oldestKept);
  }
}

/**
 * While a long poll is open, fauxqs checks the queue's timers fifty times a second, and some poll always is. This makes
 * it do so only while a message is delayed or hidden, which begins with a send or a receive.
 */
async function tickOnlyWhenNeeded(): Promise<void> {
  const { SqsQueue } = await import(new URL('sqs/sqsStore.js', import.meta.resolve('fauxqs')).href);
  const prototype: Queue = SqsQueue.prototype;
  const needsTicks = ({ pollWaiters, inflightMessages, delayedMessages, fifoDelayed }: Queue): boolean =>
    pollWaiters.length > 0 && inflightMessages.size + delayedMessages.length + fifoDelayed.size > 0;
  prototype.startPollTimerIfNeeded = function () {
    if (this.pollTimer || !needsTicks(this)) return;
    this.pollTimer = setTimeout(() => {
      this.pollTimer = undefined;
      this.processTimers();
      this.startPollTimerIfNeeded();
    }, TICK_EVERY_MS);
  };
  for (const name of ['enqueue', 'dequeue'] as const) {
    const original = prototype[name];
    prototype[name] = function (...args) {
      const result = original.apply(this, args);
      this.startPollTimerIfNeeded();
      return result;
    };
  }
}

/** Starts the upkeep once fauxqs has loaded its file. It exports neither its connection nor its queues. */
async function maintainAfterLoad(): Promise<void> {
  const { PersistenceManager } = await import(new URL('persistence.js', import.meta.resolve('fauxqs')).href);
  const prototype: Persistence = PersistenceManager.prototype;
  const { load } = prototype;
  prototype.load = function (queues, ...otherStores) {
    load.call(this, queues, ...otherStores);
    const changes = new EventEmitter();
    // Also a request whose client has gone ends this way.
    subscribe('http.server.request.start', (message) => {
      (message as { response: ServerResponse }).response.once('close', () => changes.emit('change'));
    });
    const expire = (): void => {
      try {
        expireMessages(queues, this);
        changes.emit('change');
      } catch (error) {
        log.warn('could not delete expired messages', { error });
      }
    };
    expire();
    setInterval(expire, EXPIRE_EVERY_MS);
    void keepShrinking(this.db, () => once(changes, 'change'));
  };
}

/** Gives a warning for the operator, if there is one. */
export async function serveQueueOrBucket(
  kind: 'sqs' | 's3',
  dataDir: string,
  socket: string,
): Promise<string | undefined> {
  const path = join(dataDir, SQLITE_FILE);
  const problem = await makeShrinkable(provideSqlite(), path, PAGE_BYTES[kind]);
  await Promise.all([maintainAfterLoad(), tickOnlyWhenNeeded()]);
  // fauxqs has no setting for where it listens, so its server is redirected as it is made.
  subscribe('fastify.initialization', (message) => {
    const { fastify } = message as { fastify: { listen: (options: object) => Promise<string> } };
    const listen = fastify.listen.bind(fastify);
    fastify.listen = () => listen({ path: socket }).then(() => 'http://localhost:1');
  });
  const { startFauxqs } = await import('fauxqs');
  await startFauxqs({ dataDir, logger: false });
  return problem && `${path} cannot shrink until it has been rewritten, and ${problem}. The next start tries again.`;
}
