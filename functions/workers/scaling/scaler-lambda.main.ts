import { requiredSetting } from '../../../shared/config.ts';
import { servicesFromEnvironment } from '../../control/services.ts';
import { HostGroup } from './group.ts';
import { HostQueues } from './host-queues.ts';
import { runScaling } from './scaler.ts';

const services = { ...servicesFromEnvironment(), group: new HostGroup(), hostQueues: new HostQueues() };

/** For a schedule. CloudWatch makes metrics of the line that it prints. */
export async function handler(): Promise<void> {
  const figures = await runScaling(services);
  if (!figures) return;
  const Metrics = Object.keys(figures).map((Name) => ({ Name }));
  const _aws = {
    Timestamp: Date.now(),
    CloudWatchMetrics: [{ Namespace: 'Torpor', Dimensions: [['Group']], Metrics }],
  };
  process.stdout.write(`${JSON.stringify({ _aws, Group: requiredSetting('TORPOR_HOST_GROUP'), ...figures })}\n`);
}
