import { Duration } from 'aws-cdk-lib';
import { Rule, Schedule } from 'aws-cdk-lib/aws-events';
import { LambdaFunction } from 'aws-cdk-lib/aws-events-targets';
import { Effect, PolicyStatement } from 'aws-cdk-lib/aws-iam';
import { Architecture, Code, Function as Lambda, type RecursiveLoop, Runtime } from 'aws-cdk-lib/aws-lambda';
import { SqsEventSource } from 'aws-cdk-lib/aws-lambda-event-sources';
import type { IQueue } from 'aws-cdk-lib/aws-sqs';
import type { Construct } from 'constructs';
import type { Access } from './access.ts';
import { programFolder, programFolderWithZstd } from './assets.ts';
import { suppressNag } from './checks.ts';
import { type Deployment, environmentOf, type Settings } from './deployment.ts';
import { allow, grantAccess, newRole } from './grants.ts';

export interface FunctionSpec {
  /** The bundle in `dist/`. */
  program: string;
  /** @default 'handler' */
  exported?: string;
  access: Access;
  timeout: Duration;
  /** @default 512 */
  memoryMib?: number;
  settings?: Settings;
  /** Settings that the user's replace. */
  defaults?: Settings;
  recursiveLoop?: RecursiveLoop;
  /** It gets the zstd add-on, and runs on x86-64 so that the hosts' build of that serves it too. */
  needsZstd?: boolean;
}

/** What Lambda itself does under the function's role, to join a VPC. */
const VPC_ACTIONS = [
  'ec2:CreateNetworkInterface',
  'ec2:DescribeNetworkInterfaces',
  'ec2:DescribeSubnets',
  'ec2:DeleteNetworkInterface',
  'ec2:AssignPrivateIpAddresses',
  'ec2:UnassignPrivateIpAddresses',
];

/** A function with a role of its own. Only one that calls hosts is in the VPC. */
export function newFunction(scope: Construct, id: string, deployment: Deployment, spec: FunctionSpec): Lambda {
  const { program, exported = 'handler', access, timeout, memoryMib = 512, settings, defaults, recursiveLoop } = spec;
  const { network, logs } = deployment;
  const role = newRole(scope, `${id}Role`, 'lambda');
  logs.grantWrite(role);
  if (access.callsHosts) {
    allow(role, VPC_ACTIONS, ['*']);
    // That key is set on the calls of the function's own code, and on none of Lambda's.
    const conditions = { Null: { 'lambda:SourceFunctionArn': 'false' } };
    role.addToPolicy(new PolicyStatement({ effect: Effect.DENY, actions: VPC_ACTIONS, resources: ['*'], conditions }));
  }
  suppressNag(
    role,
    'IAM5',
    'Wildcards end a key prefix or the prefix of host queues. Joining a VPC can name no resource.',
  );
  const lambda = new Lambda(scope, id, {
    runtime: Runtime.NODEJS_24_X,
    architecture: spec.needsZstd ? Architecture.X86_64 : Architecture.ARM_64,
    code: Code.fromAsset((spec.needsZstd ? programFolderWithZstd : programFolder)(scope, program)),
    handler: `dist/${program}.${exported}`,
    role,
    timeout,
    memorySize: memoryMib,
    logGroup: logs,
    recursiveLoop,
    environment: {
      ...defaults,
      ...environmentOf(deployment, { ...grantAccess(role, deployment, access), ...settings }),
    },
    ...(access.callsHosts && { vpc: network.vpc, vpcSubnets: network.subnets, securityGroups: [network.callers] }),
  });
  suppressNag(lambda, 'L1', 'Node 24 is the newest version that the bundles are tested on.');
  return lambda;
}

/** A scheduled function. A failed run is not retried, since the next one does what it left. */
export function newScheduled(
  scope: Construct,
  id: string,
  deployment: Deployment,
  { everyMinutes = 1, ...spec }: FunctionSpec & { everyMinutes?: number },
): Lambda {
  const worker = newFunction(scope, id, deployment, spec);
  const maxEventAge = Duration.minutes(1);
  worker.configureAsyncInvoke({ retryAttempts: 0, maxEventAge });
  const schedule = Schedule.rate(Duration.minutes(everyMinutes));
  new Rule(scope, `${id}Schedule`, { schedule, targets: [new LambdaFunction(worker, { maxEventAge })] });
  return worker;
}

/**
 * The concurrency for each queue. All functions share the account's limit, 1,000 by default, and the API must not be
 * starved.
 */
const CALLS_AT_ONCE_MAX = 100;

/** Only the messages that the worker reports as failed are delivered again. */
export function consume(worker: Lambda, queue: IQueue, batchSize: number): void {
  worker.addEventSource(
    new SqsEventSource(queue, { batchSize, maxConcurrency: CALLS_AT_ONCE_MAX, reportBatchItemFailures: true }),
  );
}
