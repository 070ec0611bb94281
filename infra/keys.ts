import { CustomResource, Duration, RemovalPolicy } from 'aws-cdk-lib';
import type { CfnFunction } from 'aws-cdk-lib/aws-lambda';
import { CfnSecret, type ISecret, Secret } from 'aws-cdk-lib/aws-secretsmanager';
import { Construct } from 'constructs';
import { ACCESS } from './access.ts';
import { suppressNag } from './checks.ts';
import type { Data } from './data.ts';
import type { Deployment } from './deployment.ts';
import { newFunction } from './function.ts';
import { allow, allowKeyThrough } from './grants.ts';

/** It starts as a placeholder. CDK's own construct would add to the key's policy, which may be somebody else's. */
export function newSecret(scope: Construct, id: string, { key }: Data, description: string): ISecret {
  const generateSecretString = { excludePunctuation: true };
  const secret = new CfnSecret(scope, id, { description, kmsKeyId: key.keyArn, generateSecretString });
  secret.applyRemovalPolicy(RemovalPolicy.DESTROY);
  suppressNag(
    secret,
    'SMG4',
    'Operator keys are rotated through the API, and tickets last 30 seconds and stay in the VPC.',
  );
  return Secret.fromSecretCompleteArn(scope, `${id}Arn`, secret.ref);
}

/** Makes the first operator key and the ticket keys during a deployment, so that neither is in the template. */
export class Keys extends Construct {
  readonly operatorSecret: ISecret;
  readonly ticketPublicKey: string;

  constructor(scope: Construct, id: string, deployment: Deployment) {
    super(scope, id);
    const { data, ticketSecret } = deployment;
    this.operatorSecret = newSecret(this, 'OperatorKey', data, "Torpor's first operator key");
    const maker = newFunction(this, 'Maker', deployment, {
      program: 'keys-lambda',
      access: ACCESS.keys,
      timeout: Duration.minutes(2),
      settings: { TORPOR_OPERATOR_SECRET: this.operatorSecret.secretArn, TORPOR_TICKET_SECRET: ticketSecret.secretArn },
    });
    const secrets = [this.operatorSecret.secretArn, ticketSecret.secretArn];
    allow(maker, ['secretsmanager:GetSecretValue', 'secretsmanager:PutSecretValue'], secrets);
    allowKeyThrough(maker, data.key, 'secretsmanager', { writes: true });
    const { s3Key } = (maker.node.defaultChild as CfnFunction).code as CfnFunction.CodeProperty;
    const made = new CustomResource(this, 'Made', {
      resourceType: 'Custom::TorporKeys',
      serviceToken: maker.functionArn,
      serviceTimeout: Duration.minutes(10),
      // A change of any of these runs it again.
      properties: { Table: data.table.tableName, Secrets: secrets, Code: s3Key },
    });
    this.ticketPublicKey = made.getAttString('TicketPublicKey');
  }
}
