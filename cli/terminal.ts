import { messageOf } from '../shared/errors.ts';

/** Controls, which a terminal obeys, and the marks that make it show text in another order. */
const UNPRINTABLE = /[\p{Cc}\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu;
const SHORT_ESCAPES: Record<string, string> = { '\n': '\\n', '\r': '\\r', '\t': '\\t' };
/** Shells add the signal's number to it. */
export const EXIT_BY_SIGNAL = 128;
/** As if SIGPIPE had ended it, which Node ignores. */
const EXIT_READER_LEFT = 141;

/** Text that a terminal only shows, on one line. The escapes are also JSON's. */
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

let lastWork: (() => Promise<unknown>) | undefined;
let hasOutputFailed = false;

/** Has `work` run to its end or failure before a failed write ends the process. */
export function beforeOutputFailureExit(work: () => Promise<unknown>): void {
  lastWork = work;
}

function onOutputError(error: NodeJS.ErrnoException): void {
  if (hasOutputFailed) return;
  hasOutputFailed = true;
  if (error.code !== 'EPIPE') say(`Cannot write the output: ${error.message}.`);
  const code = error.code === 'EPIPE' ? EXIT_READER_LEFT : 1;
  if (!lastWork) process.exit(code);
  // The command may come to its own end first, and the exit code is this one all the same.
  process.once('exit', () => {
    process.exitCode = code;
  });
  void lastWork().finally(() => process.exit(code));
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
