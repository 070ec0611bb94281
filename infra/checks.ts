import { Token, Validations } from 'aws-cdk-lib';
import { InstanceArchitecture, type InstanceType } from 'aws-cdk-lib/aws-ec2';
import type { IConstruct } from 'constructs';

export function wholeNumber(name: string, value: number, min: number, max: number): number {
  if (Token.isUnresolved(value) || (Number.isInteger(value) && value >= min && value <= max)) return value;
  throw new Error(`${name} must be a whole number from ${min} to ${max}, not ${value}.`);
}

export function x86(name: string, type: InstanceType): InstanceType {
  if (type.architecture === InstanceArchitecture.X86_64) return type;
  throw new Error(`${name} must be an x86-64 type, and ${type} is not.`);
}

/** Records why one of cdk-nag's AWS Solutions rules does not hold here. It needs no cdk-nag to be installed. */
export function suppressNag(construct: IConstruct, rule: string, reason: string): void {
  Validations.of(construct).acknowledge({ id: `AwsSolutions-${rule}`, reason });
}
