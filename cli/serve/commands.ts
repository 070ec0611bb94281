import { Argument, type Command } from 'commander';
import { withExamples } from '../commands/define.ts';
import { becomeRoot } from '../setup/root.ts';
import { HOST_SETTINGS, optionsOf, SERVE_SETTINGS } from './settings.ts';

const CONFIG_HELP = 'a file of NAME=value settings, which the environment and flags override';

/** Adds `torpor serve` and `torpor host`. */
export function addServeCommands(program: Command): void {
  const part = new Argument('[part]', 'what to run; `init` makes the table, bucket, queues and keys, and ends');
  const serve = program
    .command('serve')
    .description('Run the control plane against services that you name.')
    .addArgument(part.choices(['all', 'edge', 'workers', 'init']).default('all'))
    .option('--config <file>', `${CONFIG_HELP}; \`init\` writes it (default /etc/torpor/serve.env)`)
    .option('--new-key', 'with `init`: make another operator key')
    .option('--json', 'print one line of JSON when ready')
    .action(async (chosen, flags) => {
      if (chosen === 'init') await (await import('./init.ts')).init(flags);
      else await (await import('./serve.ts')).serve(chosen, flags);
    });
  for (const option of optionsOf(SERVE_SETTINGS)) serve.addOption(option);
  withExamples(serve, [
    'serve init --table torpor --bucket my-sandboxes --queue-prefix torpor',
    'serve --config /etc/torpor/serve.env',
  ]);

  const host = program
    .command('host')
    .description('Join this machine to a deployment, and run its sandboxes.')
    .option('--config <file>', CONFIG_HELP)
    .option('--no-setup', 'install and build nothing first (TORPOR_HOST_SETUP=0)')
    .action(async (flags) => {
      await becomeRoot();
      await (await import('../host/host.ts')).host(flags);
    });
  for (const option of optionsOf(HOST_SETTINGS)) host.addOption(option);
  withExamples(host, ['host --config /etc/torpor/host.env --listen 10.0.0.7']);
}
