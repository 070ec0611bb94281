import type { IMachineImage } from 'aws-cdk-lib/aws-ec2';
import type { ILogGroup } from 'aws-cdk-lib/aws-logs';
import type { ISecret } from 'aws-cdk-lib/aws-secretsmanager';
import type { Data } from './data.ts';
import type { Network } from './network.ts';
import type { Queues } from './queues.ts';

export type Settings = Readonly<Record<string, string>>;

/** What every part of one deployment is built on. */
export interface Deployment {
  /** Unique in the account and region. Host queues and the group of hosts are named after it. */
  name: string;
  data: Data;
  network: Network;
  queues: Queues;
  logs: ILogGroup;
  ticketSecret: ISecret;
  machineImage: IMachineImage;
  diskRoles: readonly string[];
  /** The user's `settings` prop. */
  settings: Settings;
}

export const hostGroupName = ({ name }: Deployment): string => `${name}-hosts`;
/** The scaler removes any queue below this whose instance has gone. */
export const groupQueuePrefix = ({ name }: Deployment): string => `${name}-host-ec2`;
/** Every host's queue starts with this, also that of a machine from elsewhere. */
export const hostQueuePrefix = ({ name }: Deployment): string => `${name}-host`;

/** A part's whole environment. The user's settings cannot replace what wires the parts together. */
export function environmentOf({ data, settings }: Deployment, own: Settings): Settings {
  const wiring = { TORPOR_TABLE: data.table.tableName, TORPOR_BUCKET: data.bucket.bucketName, ...own };
  for (const [name, value] of Object.entries(settings)) {
    if (!/^TORPOR_[A-Z0-9_]+$/.test(name))
      throw new Error(`settings takes TORPOR_* names, not ${JSON.stringify(name)}.`);
    if (name in wiring) throw new Error(`settings cannot hold ${name}, which the stack sets.`);
    // They are quoted in a file that both systemd and a shell read.
    if (/['\p{Cc}]/u.test(value)) throw new Error(`The setting ${name} must have no single quote or line break.`);
  }
  return { ...settings, ...wiring };
}
