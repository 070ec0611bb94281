import { isUtf8 } from 'node:buffer';
import { createReadStream } from 'node:fs';
import { lstat, readdir, readlink } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { constants, createGzip } from 'node:zlib';
import { type Header, pack } from 'tar-stream';
import type { Choice } from '../../shared/templates/dockerignore.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { TorporError } from '../errors.ts';
import type { TransferCounter } from './transfer-counter.ts';

/** The plain header has only whole seconds. */
const exactTime = (timeMs: number): object => ({ mtime: (timeMs / SECOND_MS).toFixed(6) });

/** A folder's contents as a tar.gz archive. Links are packed as links, and never followed. */
export async function* packFolder(
  folder: string,
  counter: TransferCounter,
  choose: (path: string) => Choice = () => 'take',
  owner: { uid?: number; gid?: number } = {},
  timeOf?: (timeMs: number) => number,
): AsyncGenerator<Uint8Array> {
  const archive = pack();
  const gzip = createGzip({ level: constants.Z_BEST_SPEED });

  const addEmpty = (header: Partial<Header> & { name: string }): Promise<void> =>
    new Promise((resolve, reject) => {
      archive.entry(header, (error) => (error ? reject(error) : resolve())).on('error', reject);
    });

  async function addFile(name: string, header: { size: number; pax?: object }): Promise<void> {
    const { size } = header;
    async function* bytes(): AsyncGenerator<Uint8Array> {
      const file = size > 0 ? createReadStream(join(folder, name), { end: size - 1 }) : undefined;
      yield* counter.file(file ?? []);
      if (file && file.bytesRead < size) throw new TorporError('conflict', `${name} shrank while it was being read.`);
    }
    await pipeline(bytes, archive.entry({ ...header, name }) as unknown as NodeJS.WritableStream);
  }

  async function addAll(below: string): Promise<void> {
    for (const raw of (await readdir(join(folder, below), 'buffer')).sort(Buffer.compare)) {
      const name = `${below}${raw}`;
      const choice = choose(name);
      if (choice === 'drop') continue;
      if (!isUtf8(raw)) {
        counter.skip(name, 'its name is not UTF-8');
        continue;
      }
      const stats = await lstat(join(folder, name));
      const header = { ...owner, mode: stats.mode & 0o777, mtime: stats.mtime, size: stats.isFile() ? stats.size : 0 };
      if (stats.isDirectory()) {
        await addEmpty({ ...header, name, type: 'directory' });
        await addAll(`${name}/`);
      } else if (choice === 'look inside') {
        // The rules exclude this entry, unless it is a folder with exceptions inside.
      } else if (stats.isSymbolicLink()) {
        await addEmpty({ ...header, name, type: 'symlink', linkname: await readlink(join(folder, name)) });
      } else if (stats.isFile()) await addFile(name, { ...header, pax: timeOf && exactTime(timeOf(stats.mtimeMs)) });
      else counter.skip(name, 'it is not a file, folder or link');
    }
  }

  // A failure destroys `gzip`, and so reaches whoever reads it.
  pipeline(archive as AsyncIterable<Uint8Array>, gzip).catch(() => archive.destroy());
  addAll('').then(
    () => archive.finalize(),
    (error: Error) => gzip.destroy(error),
  );
  try {
    yield* gzip;
  } finally {
    archive.destroy();
  }
}
