import { type Command, Option } from 'commander';
import { durationMs } from '../client/quantities.ts';

const WHERE = `
It works on the running stack in --data-dir. Without that flag, TORPOR_TABLE, TORPOR_BUCKET and AWS_REGION
(and TORPOR_DYNAMODB_ENDPOINT and TORPOR_S3_ENDPOINT, if not AWS) name a deployment instead.`;

function storageCommand(program: Command, name: string): Command {
  return program
    .command(name)
    .addOption(new Option('--data-dir <dir>', 'the data folder of a running `torpor up`'))
    .option('--json', 'print the result as one line of JSON')
    .addHelpText('after', WHERE);
}

export function addStorageCommands(program: Command): void {
  storageCommand(program, 'verify')
    .description('Check every snapshot that is held, and name what any damage affects.')
    .addHelpText('after', '\nExit codes: 0 all is sound, 1 the check could not finish, 2 damage was found.')
    .action(async (options) => (await import('./verify.ts')).verifyCommand(options));

  storageCommand(program, 'collect')
    .description(
      'Delete what nothing refers to, and compact mostly dead packs. The workers also do this by themselves.',
    )
    .option('--dry-run', 'say what would be done, and change nothing')
    .option('--grace <duration>', 'how long garbage waits, such as 0 or 15m (default: 1h)', durationMs)
    .addHelpText('after', '\nExit codes: 0 done, 1 it could not finish, 2 a lineage with damage was left alone.')
    .action(async (options) => (await import('./collect.ts')).collectCommand(options));
}
