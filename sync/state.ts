// The last agreed state of a pair of folders, as lines of JSON: a header, and then updates. Each is flushed before the
// sync acts on it, so only the last line can be torn.
import { createHash, randomBytes } from 'node:crypto';
import { link, mkdir, open, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { ignoreErrno, isErrno } from '../shared/errors.ts';
import { batches } from './batches.ts';
import { flushPath } from './folder/flush.ts';
import { SyncError, type SyncSide } from './types.ts';

/** Version 1 has only the executable bit of each file. Such records stay until their file is next compared. */
const VERSION = 2;
/** The file is written afresh once it has this many more entries than twice those that count. */
const SLACK_ENTRIES = 1024;

const bySide = { local: z.string().optional(), remote: z.string().optional() };

/** The permissions that each side had. They can differ, since the local side does not take all that it is offered. */
const Modes = z.object({ local: z.int(), remote: z.int() });

/** A file also has the stamp under which each side is known to hold it. */
const Agreed = z.discriminatedUnion('kind', [
  z.object({
    kind: z.literal('file'),
    size: z.int(),
    hash: z.string(),
    ...bySide,
    modes: Modes.optional(),
    /** From version 1, in place of `modes`. */
    exec: z.boolean().optional(),
    /** The modification time of the first version of this path that was agreed. */
    firstMs: z.number().optional(),
    /** The side whose file was written by a sync, with the time that it has on the other side. */
    copy: z.enum(['local', 'remote']).optional(),
  }),
  z.object({ kind: z.literal('folder'), modes: Modes.optional() }),
  z.object({ kind: z.literal('link'), target: z.string() }),
]);
export type Agreed = z.infer<typeof Agreed>;

/** A write whose outcome is not known yet. If `side` turns out to hold `agreed`, it was made. */
const Intent = z.object({
  side: z.enum(['local', 'remote']),
  path: z.string(),
  agreed: Agreed.nullable(),
  keptAs: z.string().optional(),
});
export type Intent = z.infer<typeof Intent>;

const Update = z.object({
  mark: z.int().optional(),
  roots: z.object(bySide).optional(),
  agreed: z.array(z.tuple([z.string(), Agreed.nullable()])).optional(),
  /** Replaces the earlier ones. */
  intents: z.array(Intent).optional(),
});
export type Update = z.infer<typeof Update>;

const Header = z.object({ version: z.literal([1, VERSION]), id: z.string().regex(/^[\da-f]{16}$/) });

export interface Pair {
  sandbox: string;
  local: string;
  remote: string;
}

const heldHere = new Set<string>();

function isHeld(path: string, pid: number): boolean {
  // In a container, the process that left a lock may have had this one's id.
  if (pid === process.pid) return heldHere.has(path);
  try {
    return pid > 0 && process.kill(pid, 0);
  } catch (error) {
    return isErrno(error, 'EPERM');
  }
}

async function lock(path: string): Promise<void> {
  const claim = `${path}.${randomBytes(8).toString('hex')}`;
  await writeFile(claim, `${process.pid}`);
  try {
    for (;;) {
      try {
        await link(claim, path);
        return void heldHere.add(path);
      } catch (error) {
        if (!isErrno(error, 'EEXIST')) throw error;
      }
      const pid = Number(await readFile(path, 'utf8').catch(() => ''));
      if (isHeld(path, pid)) {
        throw new SyncError(
          'already_syncing',
          `Process ${pid} is syncing these folders. If it is not, delete ${path}.`,
        );
      }
      await rm(path, { force: true });
    }
  } finally {
    await rm(claim, { force: true });
  }
}

export class State {
  id = randomBytes(8).toString('hex');
  readonly agreed = new Map<string, Agreed>();
  intents: Intent[] = [];
  /** The newest mark that the sandbox is known to have stored. */
  mark = 0;
  roots: Partial<Record<SyncSide, string>> = {};
  readonly #path: string;
  readonly #pair: Pair;
  readonly #readOnly: boolean;
  /** How many entries the file holds, or `undefined` if it cannot be added to. */
  #written: number | undefined;

  private constructor(dir: string, pair: Pair, readOnly: boolean) {
    const name = createHash('sha256').update([pair.sandbox, pair.local, pair.remote].join('\0')).digest('hex');
    this.#path = join(dir, `${name.slice(0, 32)}.jsonl`);
    this.#pair = pair;
    this.#readOnly = readOnly;
  }

  static async open(dir: string, pair: Pair, { readOnly = false, reset = false }): Promise<State> {
    const state = new State(dir, pair, readOnly);
    if (!readOnly) {
      await mkdir(dir, { recursive: true, mode: 0o700 });
      await lock(`${state.#path}.lock`);
    }
    try {
      await state.#load(reset);
      return state;
    } catch (error) {
      await state.close();
      throw error;
    }
  }

  /** With nothing agreed, a missing folder cannot be mistaken for a deletion. */
  get isEmpty(): boolean {
    return this.agreed.size === 0 && this.intents.length === 0;
  }

  async record(update: Update): Promise<void> {
    this.#apply(update);
    if (this.#readOnly) return;
    if (this.#written === undefined || this.#written > 2 * this.agreed.size + SLACK_ENTRIES) return this.#rewrite();
    this.#written += entryCount(update);
    await writeLines(this.#path, 'a', [update]);
  }

  async close(): Promise<void> {
    if (this.#readOnly) return;
    await rm(`${this.#path}.lock`, { force: true });
    heldHere.delete(`${this.#path}.lock`);
  }

  async #load(reset: boolean): Promise<void> {
    const text = await readFile(this.#path, 'utf8').catch(ignoreErrno('ENOENT'));
    if (!text) return;
    const [header = '', ...lines] = text.split('\n');
    const isTorn = lines.pop() !== '';
    try {
      // A reset keeps the id, by which leftovers and the marker are found.
      const { id, version } = Header.parse(JSON.parse(header));
      this.id = id;
      if (reset) return;
      const updates = lines.map((line) => Update.parse(JSON.parse(line)));
      for (const update of updates) this.#apply(update);
      if (!isTorn && version === VERSION) this.#written = updates.reduce((sum, update) => sum + entryCount(update), 0);
    } catch (cause) {
      if (reset) return;
      const message = `${this.#path} is damaged, or is from a newer Torpor. Use --reset to merge the folders afresh.`;
      throw new SyncError('state_unreadable', message, { cause });
    }
  }

  #apply({ mark, roots, agreed = [], intents }: Update): void {
    this.mark = mark ?? this.mark;
    this.roots = { ...this.roots, ...roots };
    this.intents = intents ?? this.intents;
    for (const [path, value] of agreed) {
      if (value) this.agreed.set(path, value);
      else this.agreed.delete(path);
    }
  }

  async #rewrite(): Promise<void> {
    const { id, mark, roots, intents } = this;
    const parts = batches(this.agreed, ([path]) => ({ chars: path.length, bytes: 0 }), { bytesMax: 0 });
    const lines = [
      { version: VERSION, id, ...this.#pair },
      { mark, roots, intents },
      ...[...parts].map((agreed) => ({ agreed })),
    ];
    await writeLines(`${this.#path}.new`, 'w', lines);
    await rename(`${this.#path}.new`, this.#path);
    await flushPath(`${dirname(this.#path)}/`);
    this.#written = this.agreed.size;
  }
}

function entryCount({ agreed = [], intents = [] }: Update): number {
  return 1 + agreed.length + intents.length;
}

export async function writeLines(path: string, flags: string, lines: object[]): Promise<void> {
  const file = await open(path, flags, 0o600);
  try {
    for (const line of lines) await file.appendFile(`${JSON.stringify(line)}\n`);
    await file.datasync();
  } finally {
    await file.close();
  }
}
