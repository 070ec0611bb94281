import { text } from 'node:stream/consumers';
import { type Command, Option } from 'commander';
import type { TriggerChanges, TriggerInfo, TriggerRun } from '../../sdk/index.ts';
import { commandFields } from '../../sdk/sandbox/api.ts';
import { ago, duration } from '../../shared/figures.ts';
import { SECOND_MS } from '../../shared/units.ts';
import { connect } from '../client/connect.ts';
import { type Columns, type JsonFlag, show, showFields, showTable } from '../client/output.ts';
import { withProgress } from '../client/progress.ts';
import { durationSeconds, timerSeconds, wholeNumber } from '../client/quantities.ts';
import { environmentOf } from '../env-file.ts';
import {
  afterOptions,
  commandOf,
  define,
  type EnvFlags,
  enabledBy,
  forEachRef,
  group,
  type SwitchFlags,
  withEnvironment,
  withSwitch,
} from './define.ts';

interface TriggerFlags extends JsonFlag, EnvFlags, SwitchFlags {
  sandbox?: string;
  fork?: string;
  cwd?: string;
  user?: string;
  after?: TriggerInfo['after'];
  timeout?: number;
  concurrency?: number;
  every?: number;
}

const COLUMNS: Columns<TriggerInfo> = {
  NAME: ({ name }) => name,
  ENABLED: ({ enabled }) => (enabled ? 'yes' : 'no'),
  TARGET: ({ sandbox_id, fork }) => sandbox_id ?? `fork of ${fork?.snapshot_id}`,
  EVERY: ({ every_seconds }) => every_seconds && duration(every_seconds * SECOND_MS),
  COMMAND: ({ command }) => [command.cmd, ...(command.args ?? [])].join(' '),
};

const RUN_COLUMNS: Columns<TriggerRun> = {
  ID: ({ id }) => id,
  STATUS: ({ status }) => status,
  SOURCE: ({ source }) => source,
  EXIT: ({ signal, exit_code }) => signal ?? exit_code,
  CREATED: ({ created_at }) => ago(created_at),
  REASON: ({ reason }) => reason,
};

function withTriggerSettings(command: Command): Command {
  return withSwitch(withEnvironment(command), 'run events, as is the default', 'record events as skipped')
    .addOption(new Option('--sandbox <sandbox>', 'wake this sandbox for each event').conflicts('fork'))
    .option('--fork <checkpoint>', 'or start a new sandbox from this checkpoint for each')
    .option('-w, --cwd <path>', 'the folder to start in')
    .option('-u, --user <user>', 'the user to run as')
    .addOption(new Option('--after <action>', 'what becomes of the sandbox').choices(['pause', 'destroy', 'keep']))
    .option('--timeout <duration>', 'kill the command after this long (default: 15m)', durationSeconds)
    .option('--concurrency <n>', 'how many runs at once', wholeNumber(1, 100))
    .option('--every <duration>', 'also fire this often, or `off`', timerSeconds)
    .addHelpText(
      'after',
      '\nOptions go before the command. A new command replaces the old one with its --cwd, --user and --env.',
    )
    .passThroughOptions();
}

function changesOf(command: Command, rest: string[]): TriggerChanges {
  const words = afterOptions(command, rest);
  const flags = command.opts<TriggerFlags>();
  const context = { cwd: flags.cwd, user: flags.user, env: environmentOf(flags) };
  if (words.length === 0 && Object.values(context).some(Boolean)) {
    throw new Error('--cwd, --user and --env belong to the command, so give that too.');
  }
  return {
    command: words.length > 0 ? { ...commandFields(commandOf(words)), ...context } : undefined,
    sandbox_id: flags.sandbox,
    fork: flags.fork ? { snapshot_id: flags.fork } : undefined,
    after: flags.after,
    timeout_seconds: flags.timeout,
    max_concurrent: flags.concurrency,
    every_seconds: flags.every === 0 ? null : flags.every,
    enabled: enabledBy(flags),
  };
}

async function create(name: string, rest: string[], _flags: unknown, command: Command): Promise<void> {
  const { command: words, ...changes } = changesOf(command, rest);
  if (!words) throw new Error('A trigger needs a command to run. See `torpor trigger create --help`.');
  if (!changes.sandbox_id && !changes.fork)
    throw new Error('Say where it runs, with --sandbox or --fork before the command.');
  show(command.opts(), await connect().triggers.create({ ...changes, name, command: words }), name);
}

async function fire(ref: string, given: string | undefined, flags: JsonFlag & { id?: string; wait?: boolean }) {
  const { triggers } = connect();
  const event = given === '-' ? await text(process.stdin) : given;
  const queued = await triggers.fire(ref, { event, event_id: flags.id });
  if (!flags.wait) return show(flags, queued, queued.id);
  const run = await withProgress(`Running ${ref}`, () => triggers.waitForRun(queued));
  showFields(flags, run);
  if (run.status !== 'succeeded') process.exitCode = 1;
}

export function addTriggerCommands(program: Command): void {
  const examples = [
    'trigger create nightly --sandbox my-agent --every 1d -- ./report.sh',
    'trigger fire nightly --wait',
  ];
  const trigger = group(program, 'trigger', 'Run a command in a sandbox for each event.', examples);

  withTriggerSettings(
    define(trigger, 'create <name> <command...>', 'Create a trigger. Its command reads the event on stdin.', examples),
  ).action(create);

  withTriggerSettings(
    define(trigger, 'set <trigger> [command...]', 'Change a trigger.', ['trigger set nightly --disable']),
  ).action(async (ref, rest, _flags, command) => {
    const changed = await connect().triggers.update(ref, changesOf(command, rest));
    show(command.opts(), changed, changed.name);
  });

  define(trigger, 'ls', 'List triggers.', ['trigger ls']).action(async (flags) =>
    showTable(flags, await connect().triggers.list().all(), COLUMNS, 'No triggers. See `torpor trigger create -h`.'),
  );

  define(trigger, 'show <trigger> [run]', 'Describe a trigger, or one of its runs.', ['trigger show nightly']).action(
    async (ref, run, flags) => {
      const { triggers } = connect();
      showFields(flags, run ? await triggers.getRun(ref, run) : await triggers.get(ref));
    },
  );

  define(trigger, 'fire <trigger> [event]', 'Send an event, or with - what is on stdin.', [
    `trigger fire review '{"pull": 7}' --id pull-7 --wait`,
  ])
    .option('--id <id>', 'events with one id run once')
    .option('--wait', 'wait for the run, and exit with 1 unless it succeeds')
    .action(fire);

  define(trigger, 'runs <trigger>', "List a trigger's runs, newest first.", ['trigger runs nightly --status failed'])
    .addOption(new Option('--status <status>').choices(['queued', 'running', 'succeeded', 'failed', 'skipped']))
    .action(async (ref, flags) =>
      showTable(flags, await connect().triggers.runs(ref, { status: flags.status }).all(), RUN_COLUMNS, 'No runs.'),
    );

  define(trigger, 'rm <trigger...>', 'Delete triggers.', ['trigger rm nightly']).action((refs, flags) =>
    forEachRef(flags, refs, 'Deleting', (torpor, ref) => torpor.triggers.delete(ref)),
  );
}
