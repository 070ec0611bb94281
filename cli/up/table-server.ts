// The embedded table: dynalite on LevelDB, with its leaks corrected from outside.
import { once } from 'node:events';
import type { IncomingMessage, Server } from 'node:http';
import { createRequire } from 'node:module';
import { Readable } from 'node:stream';
import { sleep } from '../../shared/async.ts';
import { log } from '../../shared/log.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { flushBeforeAnswering } from './flush-writes.ts';

const require = createRequire(import.meta.url);

/** Entries of indexes count too. */
const DELETES_PER_COMPACTION = 1000;
/** Lets a run of deletes end before the compaction that it has earned. */
const GATHER_MS = SECOND_MS;
/** A compaction is followed by a rest this many times as long, so that a large table spends little time on them. */
const REST_FACTOR = 20;

interface LevelIterator extends AsyncIterable<unknown> {
  close(): Promise<void>;
}

/** dynalite's database. Every call that reads a range, such as a query or a scan, uses one of its two streams. */
interface Level {
  keys(range: object): LevelIterator;
  values(range: object): LevelIterator;
  createKeyStream(range: object): Readable;
  createValueStream(range: object): Readable;
  compactRange(first: string, last: string): Promise<void>;
  on(event: 'write', listener: (operations: { type: string }[]) => void): void;
}

function streamOf(iterator: LevelIterator): Readable {
  return Readable.from(iterator).once('close', () => {
    iterator.close().catch((error: unknown) => log.error('could not close an iterator of the table', { error }));
  });
}

/**
 * dynalite's own streams end their iterators with `return`, which they do not have. An iterator that stays open keeps
 * its buffers and every file that the database had when it was made, so memory, descriptors and disk all grow.
 */
function closeIteratorsAfterUse(db: Level): void {
  db.createKeyStream = (range) => streamOf(db.keys(range));
  db.createValueStream = (range) => streamOf(db.values(range));
}

/** By itself LevelDB can keep deleted items until a level of its files is full, which takes 100 MiB or more. */
function compactAfterDeletes(db: Level): void {
  let deletes = 0;
  let isCompacting = false;
  const compact = async (): Promise<void> => {
    isCompacting = true;
    while (deletes >= DELETES_PER_COMPACTION) {
      await sleep(GATHER_MS);
      deletes = 0;
      const startedAt = performance.now();
      // Each of dynalite's keys starts with a lower-case letter.
      await db.compactRange('a', '{').catch((error: unknown) => log.warn('could not compact the table', { error }));
      await sleep((performance.now() - startedAt) * REST_FACTOR);
    }
    isCompacting = false;
  };
  db.on('write', (operations) => {
    deletes += operations.filter(({ type }) => type === 'del').length;
    if (!isCompacting) void compact();
  });
}

/** dynalite does not hand out its database, so this catches it as it is made. */
function onDatabaseMade(listener: (db: Level) => void): void {
  const stores: { create(options: object): { db: Level } } = require('dynalite/db');
  const { create } = stores;
  stores.create = (options) => {
    const store = create(options);
    listener(store.db);
    return store;
  };
}

export async function serveTable(dataDir: string, socket: string): Promise<void> {
  onDatabaseMade((db) => {
    closeIteratorsAfterUse(db);
    compactAfterDeletes(db);
  });
  const dynalite: (options: object) => Server = require('dynalite');
  const server = dynalite({ path: dataDir, createTableMs: 0, deleteTableMs: 0, updateTableMs: 0 });
  // Clients close idle connections. A server that did would race their next request.
  server.keepAliveTimeout = 0;
  // dynalite's listener throws, so a client that died in the middle of a request would end the process.
  server.on('request', (request: IncomingMessage) => request.removeAllListeners('error'));
  flushBeforeAnswering(server, dataDir);
  await once(server.listen(socket), 'listening');
}
