import type { APIGatewayProxyEvent } from 'aws-lambda';
import { requiredSetting } from '../../../shared/config.ts';
import { controlServicesFromEnvironment } from '../../control/caller.ts';
import { loadTicketKey } from '../../control/ticket-secret.ts';
import { createApp } from '../app.ts';
import { serveEvent } from './gateway.ts';

await loadTicketKey();
const gateway = {
  fetch: createApp(controlServicesFromEnvironment()).fetch,
  edgeUrl: requiredSetting('TORPOR_EDGE_URL'),
};

/** For an API Gateway proxy integration with response streaming. */
export const handler = awslambda.streamifyResponse<APIGatewayProxyEvent>((event, stream, context) =>
  serveEvent(gateway, event, stream, context),
);
