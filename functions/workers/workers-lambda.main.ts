// Each export is a Lambda handler for a schedule or a queue.

import { runDrains } from '../control/placement/drain.ts';
import { servicesFromEnvironment } from '../control/services.ts';
import { loadTicketKey } from '../control/ticket-secret.ts';
import { runBookkeeping } from './bookkeeping/worker.ts';
import { runCollection } from './collection/worker.ts';
import { runMetering } from './metering/worker.ts';
import { runMigration } from './migration/worker.ts';
import { sweep } from './sweeper.ts';
import { runTemplateBuilds } from './templates/worker.ts';

export { eventDispatcher, triggerIntake, triggerRunner } from './events/worker.ts';

await loadTicketKey();
const services = servicesFromEnvironment();

export const sweeper = (): Promise<unknown> => sweep(services);
export const drainer = (): Promise<unknown> => runDrains(services);
export const collector = (): Promise<unknown> => runCollection(services);
export const meter = (): Promise<unknown> =>
  Promise.all([runMetering(services), runBookkeeping(services), runMigration(services)]);
export const templateBuilder = (): Promise<unknown> => runTemplateBuilds(services);
