// A running stack leaves a note with its URL and operator key. Only root can write in the notes' folder, and a note can
// be read by root and by the user who started the stack through sudo, who could have read the key from its output.
import { createHash } from 'node:crypto';
import { chmodSync, chownSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

const FORMAT_VERSION = 1;
/** In `/proc/PID/stat`, counted from the field after the program's name. */
const START_TIME_FIELD = 19;

export interface LocalStack {
  url: string;
  apiKey: string;
  dataDir: string;
}

interface Note extends LocalStack {
  version: number;
  pid: number;
  startTime: string | undefined;
}

const notesFolder = (): string => process.env.TORPOR_DISCOVERY_DIR || '/run/torpor-clients';

/** A process's start time, which tells it from a later process with the same id. */
function startTimeOf(pid: number): string | undefined {
  try {
    const stat = readFileSync(`/proc/${pid}/stat`, 'utf8');
    return stat.slice(stat.lastIndexOf(')') + 2).split(' ')[START_TIME_FIELD];
  } catch {
    // It has ended, or `/proc` hides other users' processes.
    return undefined;
  }
}

/** Once a stack has been killed, anyone may listen on its port, and must not be sent its key. */
function isAlive({ pid, startTime }: Note): boolean {
  const now = startTimeOf(pid);
  return now !== undefined && now === startTime;
}

/** Writes the note by which the CLI finds this process's stack. Returns the function that removes it. */
export function announce({ url, apiKey, dataDir }: LocalStack): () => void {
  const folder = notesFolder();
  if (mkdirSync(folder, { recursive: true })) chmodSync(folder, 0o755);
  const file = join(folder, `${createHash('sha256').update(dataDir).digest('hex').slice(0, 12)}.json`);
  const { pid } = process;
  const note: Note = { version: FORMAT_VERSION, url, apiKey, dataDir, pid, startTime: startTimeOf(pid) };
  const draft = `${file}.new`;
  rmSync(draft, { force: true });
  writeFileSync(draft, `${JSON.stringify(note)}\n`, { mode: 0o400, flag: 'wx' });
  if (/^\d+$/.test(process.env.SUDO_UID ?? '')) chownSync(draft, Number(process.env.SUDO_UID), -1);
  renameSync(draft, file);
  return () => rmSync(file, { force: true });
}

function orNothing<T>(read: () => T[]): T[] {
  try {
    return read();
  } catch {
    // There is no folder yet, or the note is another user's, or it has just gone.
    return [];
  }
}

/** The running stacks that this user may use. */
export function localStacks(): LocalStack[] {
  const folder = notesFolder();
  return orNothing(() => readdirSync(folder))
    .filter((name) => name.endsWith('.json'))
    .flatMap((name) => orNothing((): Note[] => [JSON.parse(readFileSync(join(folder, name), 'utf8'))]))
    .filter((note) => note?.version === FORMAT_VERSION && isAlive(note))
    .map(({ url, apiKey, dataDir }) => ({ url, apiKey, dataDir }));
}
