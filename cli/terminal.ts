import { messageOf } from '../shared/errors.ts';

/** Controls, which a terminal obeys, and the marks that make it show text in another order. */
const UNPRINTABLE = /[\p{Cc}\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu;
const SHORT_ESCAPES: Record<string, string> = { '\n': '\\n', '\r': '\\r', '\t': '\\t' };
/** A process that a signal ended exits with this plus the signal's number, as in a shell. */
export const EXIT_BY_SIGNAL = 128;
/** The exit code of a process that SIGPIPE ended. Node itself ignores that signal. */
const EXIT_READER_LEFT = 141;

/** Escapes text so that a terminal shows it on one line and obeys none of it. The escapes are valid JSON too. */
export function printable(text: string): string {
  return text.replace(
    UNPRINTABLE,
    (character) => SHORT_ESCAPES[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

/** A line for the person at the terminal. It goes to stderr, which keeps stdout for results. */
export function say(sentence: string): void {
  process.stderr.write(`${sentence.split('\n').map(printable).join('\n')}\n`);
}

/** Returns once the stream has taken it all. */
export function write(stream: NodeJS.WritableStream, data: string | Uint8Array): Promise<void> {
  return new Promise((resolve) => stream.write(data, () => resolve()));
}

let cleanUp: (() => Promise<unknown>) | undefined;
let hasOutputFailed = false;

/** Registers clean-up that runs before the process exits because of a failed write. */
export function beforeOutputFailureExit(work: () => Promise<unknown>): void {
  cleanUp = work;
}

function onOutputError(error: NodeJS.ErrnoException): void {
  if (hasOutputFailed) return;
  hasOutputFailed = true;
  if (error.code !== 'EPIPE') say(`Cannot write the output: ${error.message}.`);
  const code = error.code === 'EPIPE' ? EXIT_READER_LEFT : 1;
  if (!cleanUp) process.exit(code);
  // The command may come to its own end first, and the exit code is this one all the same.
  process.once('exit', () => {
    process.exitCode = code;
  });
  void cleanUp().finally(() => process.exit(code));
}

/** Ends the process when its output has no reader left, as in `torpor ls | head -1`. */
export function exitWithReader(): void {
  for (const stream of [process.stdout, process.stderr]) stream.off('error', onOutputError).on('error', onOutputError);
}

/** Runs a command to its end. A failure is explained, and its exit code is 1 unless the command has set another. */
export function runCommand(command: () => Promise<unknown>, explain: (error: unknown) => string = messageOf): void {
  // The SDK's notice about future Node versions is not the user's to act on: the lock file pins a version that works.
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED = 'true';
  void command()
    .catch((error: unknown) => {
      say(explain(error));
      process.exitCode ||= 1;
    })
    .then(async () => {
      const behind = [process.stdout, process.stderr].filter((stream) => stream.writableLength > 0);
      await Promise.all(behind.map((stream) => write(stream, '')));
      process.exit();
    });
}
