import { Queues } from '../../shared/aws/queues.ts';
import { Table } from '../../shared/aws/table.ts';
import { secretsFromEnvironment } from '../../shared/secrets/from-environment.ts';
import type { Secrets } from '../../shared/secrets/secrets.ts';

/** All that handlers and workers keep between calls: clients, and no state. */
export interface Services {
  table: Table;
  queues: Queues;
  secrets: Secrets;
}

export function servicesFromEnvironment(): Services {
  return { table: Table.fromEnvironment(), queues: Queues.fromEnvironment(), secrets: secretsFromEnvironment() };
}
