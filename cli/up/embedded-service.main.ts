// Serves one stand-in for an AWS service on a Unix socket: `embedded-service KIND DATA_DIR SOCKET`.
// Neither server checks who calls, so neither ever opens a TCP port.
import { mkdirSync, rmSync } from 'node:fs';
import { runProgram } from '../../shared/child.ts';
import { serveQueueOrBucket } from './fauxqs-server.ts';
import { serveTable } from './table-server.ts';

runProgram(async () => {
  const [kind, dataDir, socket] = process.argv.slice(2);
  if ((kind !== 'dynamodb' && kind !== 'sqs' && kind !== 's3') || !dataDir || !socket) {
    throw new Error('Usage: embedded-service dynamodb|sqs|s3 DATA_DIR SOCKET');
  }
  process.umask(0o077);
  mkdirSync(dataDir, { recursive: true });
  rmSync(socket, { force: true });
  if (kind !== 'dynamodb') return { kind, warning: await serveQueueOrBucket(kind, dataDir, socket) };
  await serveTable(dataDir, socket);
  return { kind };
});
