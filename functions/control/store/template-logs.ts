// A chunk is written first and then counted on the template's item, in the same write as the progress that it tells of.
// A worker that takes over writes any uncounted chunk anew, so a reader sees no line twice and misses none.

import type { Key, Table } from '../../../shared/aws/table.ts';
import { deleteAll } from '../../../shared/store/audit.ts';
import { KIB } from '../../../shared/units.ts';
import type { LogLevel } from '../../../shared/wire/templates.ts';
import { type TemplateItem, templateKey } from './templates.ts';

export type LogLine = [at: number, level: LogLevel, text: string];

export interface LogChunk extends Key {
  attempt: number;
  lines: LogLine[];
}

type LogState = Pick<TemplateItem, 'log_chunks' | 'log_bytes'>;

const CHUNK_MAX_BYTES = 128 * KIB;
/** What a line and a chunk count for on top of their text, so that a limit on bytes also bounds their number. */
const LINE_OVERHEAD_BYTES = 24;
const CHUNK_OVERHEAD_BYTES = 256;

function chunkKey(id: string, index: number): Key {
  return { ...templateKey(id), sk: `LOG#${String(index).padStart(8, '0')}` };
}

export function logLine(level: LogLevel, text: string): LogLine {
  return [Date.now(), level, text];
}

export function bytesOfLine([, , text]: LogLine): number {
  return Buffer.byteLength(text) + LINE_OVERHEAD_BYTES;
}

/** Writes lines after the end of the log. They become part of it once the result is stored on the item. */
export async function writeLog(table: Table, item: TemplateItem, lines: readonly LogLine[]): Promise<LogState> {
  let { log_chunks, log_bytes } = item;
  for (let start = 0, end = 0; start < lines.length; start = end) {
    let bytes = CHUNK_OVERHEAD_BYTES;
    while (end < lines.length && bytes < CHUNK_MAX_BYTES) bytes += bytesOfLine(lines[end++] as LogLine);
    const key = chunkKey(item.id, log_chunks++);
    await table.put<LogChunk>({ ...key, attempt: item.attempt, lines: lines.slice(start, end) });
    log_bytes += bytes;
  }
  return { log_chunks, log_bytes };
}

export async function* readLog(table: Table, item: TemplateItem, firstChunk: number): AsyncGenerator<LogChunk> {
  if (firstChunk >= item.log_chunks) return;
  const values = { ':first': chunkKey(item.id, firstChunk).sk, ':last': chunkKey(item.id, item.log_chunks - 1).sk };
  yield* table.query<LogChunk>({ partition: item.pk, range: '#sk BETWEEN :first AND :last', values });
}

export async function deleteLog(table: Table, { pk }: TemplateItem): Promise<void> {
  await deleteAll(table, await table.collect<Key>({ partition: pk, prefix: 'LOG#', only: ['pk', 'sk'] }));
}
