import { constants } from 'node:os';
import type { Command } from 'commander';
import type { Command as Argv, Exit, Sandbox, StreamOptions } from '../../sdk/index.ts';
import { type JsonFlag, printHint, show } from '../client/output.ts';
import { withProgress } from '../client/progress.ts';
import { durationMs } from '../client/quantities.ts';
import { attach, terminalSize } from '../client/shell.ts';
import { environmentOf } from '../env-file.ts';
import { beforeOutputFailureExit, EXIT_BY_SIGNAL, say, write } from '../terminal.ts';
import { afterOptions, commandOf, define, type EnvFlags, sandboxNamed, withEnvironment } from './define.ts';

// The exit codes that `timeout`, `docker run` and shells use.
const EXIT_TIMED_OUT = 124;
const EXIT_TORPOR_FAILED = 125;
const EXIT_NOT_STARTED = 127;
const PASSED_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT'] as const;

const EXIT_CODES = `
The exit code is the command's, or 128 plus the signal that ended it. 124 is a timeout, 127 a command that did not
start, and 125 a failure of Torpor's or a mistake in these options.`;

interface RunFlags extends EnvFlags, JsonFlag {
  cwd?: string;
  user?: string;
  timeout?: number;
  stdin?: boolean;
  attach?: string;
}

function exitCodeOf({ exit_code, signal, timed_out }: Exit): number {
  if (timed_out) return EXIT_TIMED_OUT;
  if (signal) return EXIT_BY_SIGNAL + (constants.signals[signal as NodeJS.Signals] ?? 0);
  return exit_code < 0 ? EXIT_NOT_STARTED : exit_code;
}

/** The first signal is passed to the command, which may want to clean up. A second signal kills it. */
async function run(sandbox: Sandbox, words: Argv, options: StreamOptions, json?: boolean): Promise<Exit> {
  const stop = new AbortController();
  const execution = sandbox.stream(words, { ...options, signal: stop.signal });
  let signals = 0;
  for (const name of PASSED_SIGNALS) {
    process.on(name, () => (signals++ === 0 ? execution.kill(name).catch(() => stop.abort(name)) : stop.abort(name)));
  }
  beforeOutputFailureExit(async () => {
    stop.abort('SIGPIPE');
    await execution.wait();
  });
  try {
    if (json) return await execution.result();
    for await (const { stream, data } of execution) await write(process[stream === 'stderr' ? stream : 'stdout'], data);
    return await execution.wait();
  } catch (error) {
    if (!stop.signal.aborted) throw error;
    return { exit_code: -1, signal: stop.signal.reason };
  }
}

async function exec(ref: string, rest: string[], _flags: unknown, command: Command): Promise<void> {
  const words = afterOptions(command, rest);
  const flags = command.opts<RunFlags>();
  if (words.length === 0) command.error("error: missing required argument 'command'");
  process.exitCode = EXIT_TORPOR_FAILED;
  const options = {
    cwd: flags.cwd,
    user: flags.user,
    env: environmentOf(flags),
    timeout_ms: flags.timeout,
    stdin: flags.stdin ? process.stdin : undefined,
    onWait: () => printHint(flags, `${ref} was paused. The command carries on when it is resumed.`),
  };
  const exit = await run(await sandboxNamed(ref), commandOf(words), options, flags.json);
  show(flags, exit, []);
  const complaint = exit.error ?? (exit.out_of_memory && 'A process of the command was killed for lack of memory.');
  if (complaint && !flags.json) say(complaint);
  process.exitCode = exitCodeOf(exit);
}

async function shell(ref: string, rest: string[], _flags: unknown, command: Command): Promise<void> {
  const words = afterOptions(command, rest);
  const flags = command.opts<RunFlags>();
  process.exitCode = EXIT_TORPOR_FAILED;
  if (!process.stdin.isTTY) throw new Error(`A shell needs a terminal. In a pipe, use \`torpor exec ${ref} bash\`.`);
  if (flags.attach && words.length > 0) throw new Error('--attach joins a terminal as it is, and takes no command.');
  const options = { cwd: flags.cwd, user: flags.user, env: environmentOf(flags), ...terminalSize() };
  const sandbox = await sandboxNamed(ref);
  const terminal = await withProgress(`Reaching ${ref}`, () =>
    flags.attach
      ? sandbox.processes.get(flags.attach)
      : sandbox.terminal({ ...options, command: words.length > 0 ? commandOf(words) : undefined }),
  );
  const exit = await attach(sandbox, terminal);
  show(flags, { process_id: terminal.id, ...exit }, []);
  if (exit?.out_of_memory) printHint(flags, 'A process in this terminal was killed for lack of memory.');
  if (!exit) printHint(flags, `It runs on. Come back with: torpor shell ${ref} --attach ${terminal.id}`);
  process.exitCode = exit ? exitCodeOf(exit) : 0;
}

function withRunOptions(command: Command): Command {
  return withEnvironment(command)
    .option('-w, --cwd <path>', 'the folder to start in')
    .option('-u, --user <user>', "the user to run as (default: the template's, or else root)")
    .passThroughOptions()
    .exitOverride(({ exitCode }) => process.exit(exitCode && EXIT_TORPOR_FAILED))
    .addHelpText('after', EXIT_CODES);
}

export function addExecCommands(program: Command): void {
  withRunOptions(
    define(program, 'exec <sandbox> <command...>', 'Run a command, with its input, output and exit code.', [
      'exec my-agent ls -la /etc',
      "exec my-agent 'make 2>&1 | tail'",
      'tar -c src | torpor exec --cwd /srv my-agent tar -x',
    ]),
  )
    .option('--timeout <duration>', 'kill it after running this long (default: 1h)', durationMs)
    .option('-n, --no-stdin', 'give it no input, as in a loop that reads lines')
    .action(exec);

  withRunOptions(
    define(program, 'shell <sandbox> [command...]', 'Open a terminal. Enter, ~ and . leave it running.', [
      'shell my-agent',
      'shell my-agent python3',
    ]),
  )
    .option('--attach <process>', 'go back to a terminal that was left running')
    .action(shell);
}
