import {
  CfnSecurityGroupIngress,
  CfnVPCEndpoint,
  GatewayVpcEndpointAwsService,
  type IVpc,
  Port,
  SecurityGroup,
  type SubnetSelection,
  SubnetType,
  Vpc,
} from 'aws-cdk-lib/aws-ec2';
import { Construct, type IDependable } from 'constructs';
import { suppressNag } from './checks.ts';
import type { TorporProps } from './props.ts';

export const HOST_PORT = 8678;

function newVpc(scope: Construct): IVpc {
  const vpc = new Vpc(scope, 'Vpc', {
    maxAzs: 2,
    natGateways: 1,
    restrictDefaultSecurityGroup: false,
    subnetConfiguration: [
      { name: 'Public', subnetType: SubnetType.PUBLIC, cidrMask: 24, mapPublicIpOnLaunch: false },
      { name: 'Private', subnetType: SubnetType.PRIVATE_WITH_EGRESS, cidrMask: 19 },
    ],
    // Snapshots would otherwise cross the NAT gateway, which charges by the byte.
    gatewayEndpoints: {
      S3: { service: GatewayVpcEndpointAwsService.S3 },
      DynamoDb: { service: GatewayVpcEndpointAwsService.DYNAMODB },
    },
  });
  suppressNag(
    vpc,
    'VPC7',
    "Flow logs would record every guest's connections under its host's address. Bring your own VPC for them.",
  );
  return vpc;
}

export class Network extends Construct {
  readonly vpc: IVpc;
  readonly subnets: SubnetSelection;
  readonly hosts: SecurityGroup;
  /** Functions that pass calls to hosts. */
  readonly callers: SecurityGroup;

  constructor(scope: Construct, id: string, props: TorporProps) {
    super(scope, id);
    if (props.subnets && !props.vpc) throw new Error('subnets needs vpc.');
    const vpc = props.vpc ?? newVpc(this);
    this.vpc = vpc;
    this.subnets = props.subnets ?? { subnetType: SubnetType.PRIVATE_WITH_EGRESS };
    if (vpc.selectSubnets(this.subnets).hasPublic) throw new Error('subnets must be private, with a route out.');
    this.hosts = new SecurityGroup(this, 'Hosts', { vpc, description: 'Torpor hosts' });
    this.callers = new SecurityGroup(this, 'Callers', { vpc, description: 'Torpor functions that call hosts' });
    this.hosts.addIngressRule(this.callers, Port.tcp(HOST_PORT), 'The API and workers');
    this.hosts.addIngressRule(this.hosts, Port.tcp(HOST_PORT), 'Private networks between sandboxes');
  }

  /** What an instance needs in order to reach AWS and its peers, beyond the subnets and groups that it names. */
  get connectivity(): IDependable[] {
    const isNeeded = (child: Construct): boolean =>
      child instanceof CfnVPCEndpoint || child instanceof CfnSecurityGroupIngress;
    return [
      this.vpc.selectSubnets(this.subnets).internetConnectivityEstablished,
      ...this.node.findAll().filter(isNeeded),
    ];
  }
}
