import { text } from 'node:stream/consumers';
import type { Command } from 'commander';
import type { Attachment, BucketCredentials, BucketInfo } from '../../sdk/index.ts';
import { connect } from '../client/connect.ts';
import { type Columns, type JsonFlag, show, showFields, showTable } from '../client/output.ts';
import { EXIT_SKIPPED, withProgress, withTransfer } from '../client/progress.ts';
import { say } from '../terminal.ts';
import { define, forEachRef, group, sandboxNamed } from './define.ts';
import { bucketFolder } from './settings.ts';

const KEYS = `
The keys come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or from --access-key with the secret on stdin.
Torpor keeps them, so use keys that reach this bucket and no more.`;

interface CredentialFlags extends JsonFlag {
  role?: string;
  accessKey?: string;
}

const location = ({ config, sub_path }: BucketInfo | Attachment): string =>
  `s3://${config.bucket}${sub_path ? `/${sub_path}` : ''}`;

const COLUMNS: Columns<BucketInfo> = {
  NAME: ({ name }) => name,
  BUCKET: location,
  ENDPOINT: ({ config }) => config.endpoint,
  ID: ({ id }) => id,
};

const MOUNT_COLUMNS: Columns<Attachment> = {
  PATH: ({ mount_path }) => mount_path,
  NAME: ({ name }) => name,
  BUCKET: location,
  MODE: ({ read_only }) => (read_only ? 'ro' : 'rw'),
  STATUS: ({ mount_status, mount_error }) => (mount_error ? `${mount_status}: ${mount_error}` : mount_status),
};

/** A secret in a flag would show in every user's list of processes. */
async function credentialsOf({ role, accessKey }: CredentialFlags): Promise<BucketCredentials> {
  if (role) return { role_arn: role };
  if (accessKey && process.stdin.isTTY) throw new Error('With --access-key, pipe the secret key to stdin.');
  if (accessKey) return { access_key: accessKey, secret_key: (await text(process.stdin)).trim() };
  const { AWS_ACCESS_KEY_ID: access_key, AWS_SECRET_ACCESS_KEY: secret_key, AWS_SESSION_TOKEN } = process.env;
  if (AWS_SESSION_TOKEN) throw new Error("This shell's AWS keys are temporary. Use --role, or --access-key.");
  if (access_key && secret_key) return { access_key, secret_key };
  throw new Error('The bucket needs --role, --access-key, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.');
}

function withCredentials(command: Command): Command {
  return command
    .option('--role <arn>', 'an IAM role in place of keys; see `torpor bucket trust`')
    .option('--access-key <id>', 'an access key, whose secret is read from stdin')
    .addHelpText('after', KEYS);
}

async function add(name: string, url: string, flags: CredentialFlags & { endpoint?: string; region?: string }) {
  const { disk_id: bucket, sub_path } = bucketFolder(url.replace(/^s3:\/\//, ''));
  const { region, endpoint = `https://s3.${region}.amazonaws.com` } = flags;
  if (!region && !flags.endpoint) throw new Error('Give --region for a bucket on AWS, or --endpoint for any other.');
  const config = { bucket, endpoint, region, use_path_style: flags.endpoint ? true : undefined };
  const added = await connect().buckets.register({ name, config, sub_path, credentials: await credentialsOf(flags) });
  show(flags, added, added.name);
}

async function unmount(ref: string, mount_path: string, flags: JsonFlag & { force?: boolean }): Promise<void> {
  const { buckets } = await sandboxNamed(ref);
  const found = (await buckets.list().all()).find((mount) => mount.mount_path === mount_path.replace(/\/+$/, ''));
  if (!found) throw new Error(`Nothing is mounted at ${mount_path}. \`torpor bucket ls ${ref}\` lists the mounts.`);
  const detached = await withProgress('Flushing', () =>
    buckets.detach(found.disk_id, { mount_path, force: flags.force }),
  );
  show(flags, detached, mount_path);
  if (!detached.flush_error) return;
  say(detached.flush_error);
  process.exitCode = EXIT_SKIPPED;
}

function addUseCommands(bucket: Command): void {
  define(bucket, 'mount <sandbox> <bucket> <path>', 'Mount a bucket, or BUCKET/FOLDER.', [
    'bucket mount my-agent data/2027 /mnt/data --read-only',
  ])
    .option('--read-only', 'refuse writes')
    .action(async (ref, source, mount_path, flags) => {
      const { disk_id, sub_path } = bucketFolder(source);
      const { buckets } = await sandboxNamed(ref);
      const options = { mount_path, sub_path, read_only: flags.readOnly };
      const mounted = await withProgress('Mounting', () => buckets.attach(disk_id, options));
      show(flags, mounted, mounted.mount_path);
    });

  define(bucket, 'unmount <sandbox> <path>', 'Flush and unmount.', ['bucket unmount my-agent /mnt/data'])
    .option('--force', 'even while files are being written')
    .action(unmount);

  for (const [verb, method, about, example] of [
    ['pull', 'copyIn', "Copy a bucket, or BUCKET/FOLDER, onto a sandbox's disk.", 'data/2027 /root/data'],
    ['push', 'copyOut', "Copy a sandbox's folder to a bucket, or to BUCKET/FOLDER.", 'data/results /root/out'],
  ] as const) {
    define(bucket, `${verb} <sandbox> <bucket> <path>`, about, [`bucket ${verb} my-agent ${example}`]).action(
      async (ref, source, path, flags) => {
        const { disk_id, sub_path } = bucketFolder(source);
        const { buckets } = await sandboxNamed(ref);
        await withTransfer(flags, (onProgress) => buckets[method](disk_id, { path, sub_path, onProgress }));
      },
    );
  }
}

export function addBucketCommands(program: Command): void {
  const examples = ['bucket add data s3://acme-data --region eu-west-1', 'create --mount data:/mnt/data:ro'];
  const bucket = group(program, 'bucket', 'Mount or copy S3-compatible buckets of your own.', examples);

  withCredentials(define(bucket, 'add <name> <url>', 'Register s3://BUCKET, or s3://BUCKET/FOLDER.', examples))
    .option('--region <region>', "the bucket's region")
    .option('--endpoint <url>', 'for a store other than AWS')
    .action(add);

  define(bucket, 'ls [sandbox]', "List registered buckets, or a sandbox's mounts.", ['bucket ls my-agent']).action(
    async (ref, flags) => {
      if (ref) showTable(flags, await (await sandboxNamed(ref)).buckets.list().all(), MOUNT_COLUMNS, 'No mounts.');
      else showTable(flags, await connect().buckets.list().all(), COLUMNS, 'No buckets. See `torpor bucket add -h`.');
    },
  );

  addUseCommands(bucket);

  withCredentials(define(bucket, 'rotate <bucket>', "Replace a bucket's credentials.", ['bucket rotate data'])).action(
    async (ref, flags) => show(flags, await connect().buckets.rotate(ref, await credentialsOf(flags)), ref),
  );

  define(bucket, 'trust', 'Say what an IAM role has to trust.', ['bucket trust']).action(async (flags) =>
    showFields(flags, await connect().buckets.trust()),
  );

  define(bucket, 'rm <bucket...>', 'Forget buckets. Their objects stay.', ['bucket rm data']).action((refs, flags) =>
    forEachRef(flags, refs, 'Forgetting', (torpor, ref) => torpor.buckets.unregister(ref)),
  );
}
