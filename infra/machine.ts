import { Stack } from 'aws-cdk-lib';
import {
  type BlockDevice,
  BlockDeviceVolume,
  EbsDeviceVolumeType,
  type InstanceType,
  type ISecurityGroup,
  LaunchTemplate,
  UserData,
} from 'aws-cdk-lib/aws-ec2';
import type { Role } from 'aws-cdk-lib/aws-iam';
import { Asset } from 'aws-cdk-lib/aws-s3-assets';
import type { Construct } from 'constructs';
import { releaseFolder } from './assets.ts';
import { suppressNag } from './checks.ts';
import { type Deployment, environmentOf, type Settings } from './deployment.ts';
import { allow, newRole } from './grants.ts';

export interface MachineSpec {
  kind: 'host' | 'edge';
  role: Role;
  instanceType: InstanceType;
  securityGroup: ISecurityGroup;
  settings: Settings;
  nested?: boolean;
  dataVolumeGib?: number;
}

const ROOT_GIB = 20;
/** Only what Session Manager needs. AWS's managed policy would also let a host read every parameter in the account. */
const SSM_ACTIONS = [
  'ssm:UpdateInstanceInformation',
  'ssmmessages:CreateControlChannel',
  'ssmmessages:CreateDataChannel',
  'ssmmessages:OpenControlChannel',
  'ssmmessages:OpenDataChannel',
];

export function newMachineRole(scope: Construct): Role {
  const role = newRole(scope, 'Role', 'ec2');
  allow(role, SSM_ACTIONS, ['*']);
  suppressNag(
    role,
    'IAM5',
    'Wildcards end a key prefix or the prefix of host queues. Session Manager can name no resource.',
  );
  return role;
}

function disk(deviceName: string, sizeGib: number): BlockDevice {
  const options = { encrypted: true, deleteOnTermination: true, volumeType: EbsDeviceVolumeType.GP3 };
  return { deviceName, volume: BlockDeviceVolume.ebs(sizeGib, options) };
}

/** It names the release by its hash, so that a new release is a new launch template, which replaces the instances. */
function userData(kind: MachineSpec['kind'], settings: Settings, release: Asset, region: string): UserData {
  const lines = Object.entries({ AWS_REGION: region, ...settings }).map(([name, value]) => `${name}='${value}'`);
  return UserData.custom(`#!/bin/bash
set -euo pipefail
install -D -m 600 /dev/null /etc/torpor/${kind}.env
cat >/etc/torpor/${kind}.env <<'SETTINGS'
${lines.join('\n')}
SETTINGS
command -v aws >/dev/null || { apt-get -qq update && apt-get -qq -o DPkg::Lock::Timeout=300 install awscli; }
AWS_MAX_ATTEMPTS=10 AWS_PAGER='' aws s3api get-object --region '${region}' \\
  --bucket '${release.s3BucketName}' --key '${release.s3ObjectKey}' /root/torpor.zip
python3 -m zipfile --extract /root/torpor.zip /opt/torpor
exec bash /opt/torpor/machine/bootstrap.sh ${kind}
`);
}

/** An instance with no key pair and no open SSH port, whose metadata goes no further than itself. */
export function newLaunchTemplate(scope: Construct, deployment: Deployment, spec: MachineSpec): LaunchTemplate {
  const { kind, role, instanceType, securityGroup, nested, dataVolumeGib } = spec;
  const release = new Asset(scope, 'Release', { path: releaseFolder(scope, kind) });
  allow(role, ['s3:GetObject'], [release.bucket.arnForObjects(release.s3ObjectKey)]);
  const template = new LaunchTemplate(scope, 'LaunchTemplate', {
    machineImage: deployment.machineImage,
    instanceType,
    role,
    securityGroup,
    userData: userData(kind, environmentOf(deployment, spec.settings), release, Stack.of(scope).region),
    requireImdsv2: true,
    httpPutResponseHopLimit: 1,
    cpuOptions: nested ? { nestedVirtualization: true } : undefined,
    blockDevices: [disk('/dev/xvda', ROOT_GIB), ...(dataVolumeGib ? [disk('/dev/sdf', dataVolumeGib)] : [])],
  });
  // An instance reads its release as it boots.
  template.node.addDependency(role);
  return template;
}
