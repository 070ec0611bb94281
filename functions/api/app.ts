import { type Context, Hono } from 'hono';
import { Breaker } from '../../shared/aws/outage.ts';
import { failure } from '../../shared/http/answers.ts';
import { answerOf, type Route, readCall, serve } from '../../shared/http/route.ts';
import { aside } from '../../shared/request.ts';
import { admitRequest } from '../control/billing/admission.ts';
import type { ControlServices } from '../control/caller.ts';
import { requireOperator } from '../control/caller.ts';
import { identify } from './http/auth.ts';
import type { AddRoute, ApiEnv } from './http/context.ts';
import { withIdempotency } from './http/idempotency/once.ts';
import { eachRequest, errorAnswer } from './http/requests.ts';
import { whileValid } from './http/revocation/cut.ts';
import { RevocationWatch } from './http/revocation/watch.ts';
import { requireScope } from './http/token-scope.ts';
import { serveConsole } from './native/console.ts';
import { noSuchRoute } from './native/missing.ts';
import { openApiDocument } from './native/openapi.ts';
import { accessRoutes } from './native/routes/access.ts';
import { accountRoutes } from './native/routes/accounts.ts';
import { billingRoutes } from './native/routes/billing.ts';
import { checkpointRoutes } from './native/routes/checkpoints.ts';
import { diskRoutes } from './native/routes/disks.ts';
import { egressRoutes } from './native/routes/egress.ts';
import { hostRoutes, openRoutes } from './native/routes/fleet.ts';
import { guestRoutes } from './native/routes/guest.ts';
import { networkRoutes } from './native/routes/networks.ts';
import { sandboxRoutes } from './native/routes/sandboxes.ts';
import { templateRoutes } from './native/routes/templates.ts';
import { triggerRoutes } from './native/routes/triggers.ts';
import { webhookRoutes } from './native/routes/webhooks.ts';

/** The whole HTTP API. It is the same under Lambda and under the edge's server. */
export function createApp(services: ControlServices): Hono<ApiEnv> {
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
