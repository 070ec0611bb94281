import { pipeline } from 'node:stream/promises';
import { type Pack, pack } from 'tar-stream';
import { type ArchiveSource, entriesOf } from './archive.ts';
import type { Selection } from './select.ts';
import type { Node } from './tree.ts';

type File = Selection['files'][number];

export interface Ownership {
  uid: number;
  gid: number;
  /** In place of each file's own. */
  mode?: number;
}

/**
 * For each reading of the archive, the files that each of its entries makes. Hard links stay hard links. A file that
 * is copied to two places has to become two files, and so needs a second reading.
 */
function readingsFor(files: File[]): Map<number, File[]>[] {
  const readings: Map<number, File[]>[] = [];
  const uses = new Map<Node, number>();
  for (const file of files) {
    if (file.node.ordinal === undefined) continue;
    const use = uses.get(file.node) ?? 0;
    uses.set(file.node, use + 1);
    const reading = readings[use] ?? new Map<number, File[]>();
    readings[use] = reading;
    if (!reading.get(file.node.ordinal)?.push(file)) reading.set(file.node.ordinal, [file]);
  }
  return readings;
}

async function fill(archive: Pack, source: ArchiveSource, files: File[], { uid, gid, mode }: Ownership): Promise<void> {
  const headerOf = ({ path, node }: File): Parameters<Pack['entry']>[0] => {
    // tar-stream takes a mode of 0 for none. It masks out the bit that is added here.
    return { name: path, type: node.type, mode: 0x10000 | (mode ?? node.mode), mtime: node.mtime, uid, gid };
  };
  const addEmpty = (header: Parameters<Pack['entry']>[0]): Promise<void> =>
    new Promise((resolve, reject) => archive.entry(header, (error) => (error ? reject(error) : resolve())));

  for (const file of files) {
    if (file.node.type !== 'file') await addEmpty({ ...headerOf(file), linkname: file.node.content });
  }
  for (const reading of readingsFor(files)) {
    for await (const { ordinal, header, body } of entriesOf(source)) {
      const [first, ...links] = reading.get(ordinal) ?? [];
      if (!first) {
        for await (const _ of body);
        continue;
      }
      const sink = archive.entry({ ...headerOf(first), size: header.size });
      await pipeline(body, sink as unknown as NodeJS.WritableStream);
      for (const link of links) await addEmpty({ ...headerOf(link), type: 'link', linkname: first.path });
      reading.delete(ordinal);
      if (reading.size === 0) break;
    }
  }
  archive.finalize();
}

/** A tar archive of just these files, under their new names and owner. */
export function repack(source: ArchiveSource, files: File[], ownership: Ownership): AsyncIterable<Uint8Array> {
  const archive = pack();
  fill(archive, source, files, ownership).catch((error: Error) => archive.destroy(error));
  return archive as AsyncIterable<Uint8Array>;
}
