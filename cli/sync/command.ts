import { type Command, Option } from 'commander';
import { SYNC_MODES, type SyncOptions, type SyncReport } from '../../sync/types.ts';
import { printable, say } from '../terminal.ts';
import { lineFor, summaryOf } from './lines.ts';

/** 1 is for a sync that failed or stopped. */
const EXIT = { problems: 2, conflicts: 3 };
const STOP_SIGNALS = ['SIGINT', 'SIGTERM'] as const;

type Open = (sandbox: string, command: Command) => Promise<{ sync(options: SyncOptions): Promise<SyncReport> }>;
type Flags = Omit<SyncOptions, 'local' | 'remote'> & { json?: boolean; quiet?: boolean };

const collect = (one: string, all: string[] = []): string[] => [...all, one];

async function run(open: Open, command: Command): Promise<void> {
  const [name, local, remote] = command.args as [string, string, string];
  const { json, quiet, mode, once, dryRun, exclude, gitignore, includeGit, release, reset, stateDir } =
    command.opts<Flags>();
  const sandbox = await open(name, command);
  const isSingle = once || dryRun;
  let isWatching = false;
  const onEvent: SyncOptions['onEvent'] = (event) => {
    if (json) return console.log(printable(JSON.stringify(event)));
    if (event.type === 'change') return quiet ? undefined : console.log(lineFor(event));
    if (event.type === 'connected') return;
    if (event.type !== 'synced') say(lineFor(event));
    else if (!isSingle && !isWatching) say(lineFor(event));
    if (event.type === 'synced' || event.type === 'waiting') isWatching = event.type === 'synced';
  };

  const stop = new AbortController();
  const interrupt = (): void => stop.abort(new Error('The sync was interrupted. The next one carries on from here.'));
  for (const signal of STOP_SIGNALS) process.once(signal, interrupt);
  try {
    const choices = { mode, once, dryRun, exclude, gitignore, includeGit, release, reset, stateDir };
    const report = await sandbox.sync({ local, remote, ...choices, signal: stop.signal, onEvent });
    if (json) console.log(printable(JSON.stringify({ type: 'report', ...report })));
    else say(summaryOf(report, dryRun === true));
    if (isSingle && report.problems.length > 0) process.exitCode = EXIT.problems;
    else if (isSingle && report.conflicts.length > 0) process.exitCode = EXIT.conflicts;
  } finally {
    for (const signal of STOP_SIGNALS) process.off(signal, interrupt);
  }
}

export function addSyncCommand(program: Command, open: Open): Command {
  return program
    .command('sync')
    .description('Keep a local folder and one in a sandbox the same, until interrupted.')
    .argument('<sandbox>', 'its id or name')
    .argument('<local>', 'a folder on this machine')
    .argument('<remote>', "a path in the sandbox; a relative one starts from its commands' folder")
    .option(
      '--once',
      'exit when the folders agree: with 2 if something was skipped or held back, or else 3 after a conflict',
    )
    .addOption(new Option('--mode <mode>', 'which way changes go').choices(SYNC_MODES).default('two-way'))
    .option('--dry-run', 'list what --once would do, and change nothing')
    .option('--exclude <pattern>', 'leave out what matches, as in .gitignore; repeatable', collect)
    .option('--no-gitignore', 'carry what .gitignore files leave out')
    .option('--include-git', 'carry .git too')
    .option('--release <path>', 'let through, once, a path that was held back; repeatable', collect)
    .option('--reset', 'forget the last agreed state and merge the folders, deleting nothing')
    .option('--state-dir <dir>', 'where the agreed state is kept (default: ~/.local/state/torpor/sync)')
    .option('-q, --quiet', 'do not list changes')
    .option('--json', 'print each event, and then the report, as a line of JSON')
    .action((_sandbox, _local, _remote, _flags, command: Command) => run(open, command));
}
