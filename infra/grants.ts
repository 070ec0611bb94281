import { Stack } from 'aws-cdk-lib';
import { Effect, type IGrantable, Policy, PolicyStatement, Role, ServicePrincipal } from 'aws-cdk-lib/aws-iam';
import type { IKey } from 'aws-cdk-lib/aws-kms';
import { type Construct, Dependable } from 'constructs';
import type { Access } from './access.ts';
import { type Deployment, hostGroupName, hostQueuePrefix, type Settings } from './deployment.ts';

const QUEUE_SETTINGS = { runs: 'TORPOR_RUN_QUEUE_URL', deadLetters: 'TORPOR_DEAD_LETTER_QUEUE_URL' };

export function newRole(scope: Construct, id: string, service: 'lambda' | 'ec2'): Role {
  const role = new Role(scope, id, { assumedBy: new ServicePrincipal(`${service}.amazonaws.com`) });
  // Whatever uses a role refers to it already, and has to wait only for its policy.
  Dependable.implement(role, {
    get dependencyRoots() {
      return role.node.children.filter((child) => child instanceof Policy);
    },
  });
  return role;
}

export function allow(
  who: IGrantable,
  actions: string[],
  resources: string[],
  conditions?: Record<string, unknown>,
): void {
  who.grantPrincipal.addToPrincipalPolicy(new PolicyStatement({ actions, resources, conditions }));
}

/** Lets a service use the key on this principal's behalf, and the principal do nothing with it directly. */
export function allowKeyThrough(who: IGrantable, key: IKey, service: string, { writes = false } = {}): void {
  const actions = ['kms:Decrypt', ...(writes ? ['kms:GenerateDataKey'] : [])];
  const via = `${service}.${Stack.of(key).region}.amazonaws.com`;
  allow(who, actions, [key.keyArn], { StringEquals: { 'kms:ViaService': via } });
}

export function queueArnPattern({ data }: Deployment, prefix: string): string {
  return Stack.of(data).formatArn({ service: 'sqs', resource: `${prefix}-*` });
}

function grantItems(who: IGrantable, { data }: Deployment, { items, indexes = [], never }: Access): void {
  const { tableArn } = data.table;
  for (const [action, keys] of Object.entries(items)) {
    // `ForAllValues` alone would hold for a request that names no key.
    const only = {
      'ForAllValues:StringLike': { 'dynamodb:LeadingKeys': keys },
      Null: { 'dynamodb:LeadingKeys': 'false' },
    };
    allow(who, [`dynamodb:${action}`], [tableArn], keys.includes('*') ? undefined : only);
  }
  for (const index of indexes) allow(who, ['dynamodb:Query'], [`${tableArn}/index/${index}`]);
  allowKeyThrough(who, data.key, 'dynamodb');
  if (!never) return;
  who.grantPrincipal.addToPrincipalPolicy(
    new PolicyStatement({
      effect: Effect.DENY,
      actions: ['dynamodb:*'],
      resources: [tableArn, `${tableArn}/index/*`],
      conditions: { 'ForAnyValue:StringLike': { 'dynamodb:LeadingKeys': never } },
    }),
  );
}

function grantObjects(who: IGrantable, { data }: Deployment, objects: NonNullable<Access['objects']>): void {
  const { bucket } = data;
  for (const [prefix, actions] of Object.entries(objects)) {
    const names = actions.map((action) => `s3:${action}`);
    allow(who, names, [bucket.arnForObjects(`${prefix}*`)]);
  }
  // With no condition, because S3 answers 403 for an absent object to whoever may not list the bucket.
  allow(who, ['s3:ListBucket'], [bucket.bucketArn]);
  const writes = Object.values(objects).some((actions) => actions.includes('PutObject'));
  allowKeyThrough(who, bucket.encryptionKey ?? data.key, 's3', { writes });
}

/** Grants a part its access, and gives the settings by which it finds what it was granted. */
export function grantAccess(who: IGrantable, deployment: Deployment, access: Access): Settings {
  const { data, ticketSecret } = deployment;
  const settings: Record<string, string> = {};
  grantItems(who, deployment, access);
  if (access.objects) grantObjects(who, deployment, access.objects);
  if (access.notifiesHosts) allow(who, ['sqs:SendMessage'], [queueArnPattern(deployment, hostQueuePrefix(deployment))]);
  for (const name of access.sends ?? []) {
    allow(who, ['sqs:SendMessage'], [deployment.queues[name].queueArn]);
    settings[QUEUE_SETTINGS[name]] = deployment.queues[name].queueUrl;
  }
  if (access.usesDisks && deployment.diskRoles.length > 0) {
    allow(who, ['sts:AssumeRole'], [...deployment.diskRoles], { StringLike: { 'sts:ExternalId': 'torpor-*' } });
  }
  if (access.places) settings.TORPOR_HOST_GROUP = hostGroupName(deployment);
  if (access.callsHosts) {
    allow(who, ['secretsmanager:GetSecretValue'], [ticketSecret.secretArn]);
    allowKeyThrough(who, data.key, 'secretsmanager');
    settings.TORPOR_TICKET_SECRET = ticketSecret.secretArn;
  }
  for (const [action, purposes] of [
    ['kms:Encrypt', access.seals],
    ['kms:Decrypt', access.opens],
  ] as const) {
    if (!purposes) continue;
    allow(who, [action], [data.key.keyArn], { StringEquals: { 'kms:EncryptionContext:purpose': purposes } });
    settings.TORPOR_KMS_KEY_ID = data.key.keyArn;
  }
  return settings;
}
