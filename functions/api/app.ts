import { type Context, Hono } from 'hono';
import { Breaker } from '../../shared/aws/outage.ts';
import { requiredSetting } from '../../shared/config.ts';
import { failure } from '../../shared/http/answers.ts';
import { answerOf, type Route, readCall, serve } from '../../shared/http/route.ts';
import { aside } from '../../shared/request.ts';
import { signingKey } from '../../shared/tickets.ts';
import { servicesFromEnvironment } from '../services.ts';
import { EventQueues } from '../workers/triggers/event-queues.ts';
import { identify, requireOperator } from './auth.ts';
import { admitRequest } from './billing/admission.ts';
import { serveConsole } from './console/serve.ts';
import type { AddRoute, ApiEnv, ApiServices } from './context.ts';
import { withIdempotency } from './idempotency/once.ts';
import { noSuchRoute } from './missing.ts';
import { parsePresets } from './network/presets.ts';
import { parsePreviewUrl } from './network/preview-url.ts';
import { requireScope } from './network/tokens.ts';
import { openApiDocument } from './openapi.ts';
import { eachRequest, errorAnswer } from './requests.ts';
import { whileValid } from './revocation/cut.ts';
import { RevocationWatch } from './revocation/watch.ts';
import { accessRoutes } from './routes/access.ts';
import { accountRoutes } from './routes/accounts.ts';
import { billingRoutes } from './routes/billing.ts';
import { checkpointRoutes } from './routes/checkpoints.ts';
import { diskRoutes } from './routes/disks.ts';
import { egressRoutes } from './routes/egress.ts';
import { hostRoutes, openRoutes } from './routes/fleet.ts';
import { guestRoutes } from './routes/guest.ts';
import { networkRoutes } from './routes/networks.ts';
import { sandboxRoutes } from './routes/sandboxes.ts';
import { templateRoutes } from './routes/templates.ts';
import { triggerRoutes } from './routes/triggers.ts';
import { webhookRoutes } from './routes/webhooks.ts';

export function apiServicesFromEnvironment(): ApiServices {
  return {
    ...servicesFromEnvironment(),
    eventQueues: EventQueues.fromEnvironment(),
    ticketKey: signingKey(requiredSetting('TORPOR_TICKET_PRIVATE_KEY')),
    region: requiredSetting('AWS_REGION'),
    presets: parsePresets(process.env.TORPOR_EGRESS_PRESETS),
    previewUrl: parsePreviewUrl(process.env.TORPOR_PREVIEW_URL),
  };
}

/** The whole HTTP API. It is the same under Lambda and under the edge's server. */
export function createApp(services: ApiServices): Hono<ApiEnv> {
  const app = new Hono<ApiEnv>();
  app.use(eachRequest);
  app.onError(errorAnswer);
  app.notFound((c) => failure(noSuchRoute(c.req.method, c.req.path), {}));

  // While the table is away, requests are turned back at their first read.
  const breaker = new Breaker();
  const revocations = new RevocationWatch();
  const contracts: Route[] = [];
  const addOpen: AddRoute<object> = (contract, handler) => {
    contracts.push({ ...contract, access: 'anyone' });
    serve(app, contract, () => ({}), handler);
  };
  const add: AddRoute = (contract, handler) => {
    contracts.push(contract);
    const once = withIdempotency(contract, handler);
    app.on(contract.method, contract.path, async (c: Context<ApiEnv>) => {
      const identity = await breaker.run(() => identify(services, c));
      return whileValid(revocations, { c, ...identity }, async (caller) => {
        requireScope(caller, contract, c.req.param('id'));
        if (contract.access === 'operator') requireOperator(caller, 'This route');
        await aside(() => admitRequest(caller));
        const call = await readCall(c, contract);
        // A body can be held back until after the revocation.
        caller.revoked?.throwIfAborted();
        return answerOf(await once({ ...call, caller }));
      });
    });
  };
  openRoutes(addOpen, services);
  hostRoutes(add);
  accountRoutes(add);
  sandboxRoutes(add);
  guestRoutes(add);
  checkpointRoutes(add);
  templateRoutes(add);
  billingRoutes(add);
  egressRoutes(add);
  accessRoutes(add);
  networkRoutes(add);
  triggerRoutes(add);
  webhookRoutes(add);
  diskRoutes(add);
  app.get('/openapi.json', (c) => c.json(openApiDocument(contracts)));
  serveConsole(app);
  return app;
}
