import type { Server } from 'node:http';
import { Gauge, Histogram } from 'prom-client';
import { observations } from '../../../shared/metrics-events.ts';
import { BUCKETS_SECONDS, serveMetrics } from '../../../shared/metrics-server.ts';

export async function serveEdgeMetrics(edge: Server): Promise<void> {
  await serveMetrics('TORPOR_EDGE_METRICS_PORT', (registers) => {
    const requests = new Histogram({
      name: 'torpor_api_request_seconds',
      help: 'API requests, by the time to the head of their answer.',
      labelNames: ['method', 'route', 'status'],
      buckets: BUCKETS_SECONDS,
      registers,
    });
    observations.on('request', ({ seconds, ...labels }) => requests.observe(labels, seconds));
    new Gauge({
      name: 'torpor_edge_connections',
      help: 'Open connections of clients, with tunnels, shells and previews.',
      registers,
      async collect() {
        this.set(await new Promise<number>((resolve) => edge.getConnections((_error, count) => resolve(count))));
      },
    });
  });
}
