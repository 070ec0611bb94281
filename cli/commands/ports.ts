import { once } from 'node:events';
import { type Command, InvalidArgumentError, Option } from 'commander';
import { explain } from '../client/explain.ts';
import { type JsonFlag, printHint, show } from '../client/output.ts';
import { wholeNumber } from '../client/quantities.ts';
import { say } from '../terminal.ts';
import { define, many, sandboxNamed } from './define.ts';
import { previewAccess, type SettingFlags } from './settings.ts';

function portPair(text: string): { local: number; remote: number } {
  const [, local, remote] = /^(?:(\d*):)?(\d+)$/.exec(text) ?? [];
  if (!remote) throw new InvalidArgumentError('It must be like 3000, 8080:3000 or :3000.');
  return { local: wholeNumber(0, 65535)((local ?? remote) || '0'), remote: wholeNumber(1, 65535)(remote) };
}

async function portForward(
  ref: string,
  ports: ReturnType<typeof portPair>[],
  flags: JsonFlag & { address: string },
): Promise<void> {
  const sandbox = await sandboxNamed(ref);
  const { address } = flags;
  const onError = (error: Error): void => say(explain(error, flags.json));
  const forwards = [];
  for (const { local, remote } of ports) {
    const { port } = await sandbox.network.forward(remote, { localPort: local, address, onError });
    forwards.push({ address, local_port: port, port: remote });
  }
  const stopped = Promise.race(['SIGINT', 'SIGTERM'].map((name) => once(process, name)));
  const lines = forwards.map(({ local_port, port }) => `${address}:${local_port} -> ${sandbox.name}:${port}`);
  show(flags, forwards, lines);
  printHint(flags, 'Ctrl-C stops.');
  await stopped;
}

async function preview(
  ref: string,
  port: number,
  flags: Pick<SettingFlags, 'json' | 'public' | 'private'> & { rotate?: boolean },
): Promise<void> {
  const sandbox = await sandboxNamed(ref);
  if (flags.rotate) await sandbox.network.rotatePreviewToken();
  const ingress_access = previewAccess(flags);
  if (ingress_access || !sandbox.info.ingress_enabled) await sandbox.update({ ingress_enabled: true, ingress_access });
  const url = sandbox.network.previewUrl(port);
  const isPublic = !sandbox.info.ingress_token_required;
  show(flags, { url, public: isPublic }, url);
  printHint(
    flags,
    isPublic
      ? "Anyone who knows the sandbox's id can visit its ports. --private ends that."
      : "Whoever has this link can visit the sandbox's ports. --rotate ends it.",
  );
}

export function addPortCommands(program: Command): void {
  define(program, 'port-forward <sandbox>', "Serve a sandbox's ports on this machine.", [
    'port-forward my-agent 3000',
    'port-forward my-agent 8080:80 :5432',
  ])
    .argument('<ports...>', 'PORT, LOCAL:PORT, or :PORT for a free local one', many(portPair))
    .option('--address <address>', 'where to listen', '127.0.0.1')
    .action(portForward);

  define(program, 'preview <sandbox>', "Switch a sandbox's previews on, and print the link to a port.", [
    'preview my-agent 3000',
    'preview my-agent 3000 --rotate',
  ])
    .argument('<port>', 'the port that its server listens on', wholeNumber(1, 65535))
    .addOption(new Option('--public', 'let anyone who knows its id visit').conflicts(['private', 'rotate']))
    .option('--private', 'make public previews need a token')
    .option('--rotate', 'end the links that have been given out')
    .action(preview);
}
