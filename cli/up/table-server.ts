// The embedded table: dynalite on LevelDB, with two of its faults corrected from outside.
import { once } from 'node:events';
import type { IncomingMessage, Server } from 'node:http';
import { createRequire } from 'node:module';
import { Readable } from 'node:stream';
import { log } from '../../shared/log.ts';
import { flushBeforeAnswering } from './flush-writes.ts';

const require = createRequire(import.meta.url);

interface LevelIterator extends AsyncIterable<unknown> {
  close(): Promise<void>;
}

/** dynalite's database. Every call that reads a range, such as a query or a scan, uses one of its two streams. */
interface Level {
  keys(range: object): LevelIterator;
  values(range: object): LevelIterator;
  createKeyStream(range: object): Readable;
  createValueStream(range: object): Readable;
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
function closeIteratorsAfterUse(): void {
  const stores: { create(options: object): { db: Level } } = require('dynalite/db');
  const { create } = stores;
  stores.create = (options) => {
    const store = create(options);
    const { db } = store;
    db.createKeyStream = (range) => streamOf(db.keys(range));
    db.createValueStream = (range) => streamOf(db.values(range));
    return store;
  };
}

export async function serveTable(dataDir: string, socket: string): Promise<void> {
  closeIteratorsAfterUse();
  const dynalite: (options: object) => Server = require('dynalite');
  const server = dynalite({ path: dataDir, createTableMs: 0, deleteTableMs: 0, updateTableMs: 0 });
  // Clients close idle connections. A server that did would race their next request.
  server.keepAliveTimeout = 0;
  // dynalite's listener throws, so a client that died in the middle of a request would end the process.
  server.on('request', (request: IncomingMessage) => request.removeAllListeners('error'));
  flushBeforeAnswering(server, dataDir);
  await once(server.listen(socket), 'listening');
}
