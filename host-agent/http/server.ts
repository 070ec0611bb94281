import type { KeyObject } from 'node:crypto';
import type { EventEmitter } from 'node:events';
import type { Server } from 'node:http';
import { type Context, Hono } from 'hono';
import type { Table } from '../../shared/aws/table.ts';
import { TorporError } from '../../shared/errors.ts';
import { failure } from '../../shared/http/answers.ts';
import { clientGone } from '../../shared/http/input.ts';
import { serve } from '../../shared/http/route.ts';
import { httpServer } from '../../shared/http/server.ts';
import { asksFor, onUpgrade, TUNNEL_PROTOCOL, upgradesTo } from '../../shared/http/upgrade.ts';
import { log } from '../../shared/log.ts';
import { secretsFromEnvironment } from '../../shared/secrets/from-environment.ts';
import { checkTicket } from '../../shared/tickets.ts';
import {
  ACTOR_HEADER,
  CLIENT_HEADER,
  NOT_RUNNING_HEADER,
  PROCESS_ID_HEADER,
  TICKET_HEADER,
} from '../../shared/wire/guest-routes.ts';
import { audit } from '../audit.ts';
import { bucketRoutes } from '../buckets/routes.ts';
import type { HostedSandbox } from '../sandbox/hosted-sandbox.ts';
import type { AddRoute, Admitted, AuditedAction } from './admitted.ts';
import { connectivityRoutes } from './connections.ts';
import { fileRoutes } from './files.ts';
import { processRoutes } from './processes.ts';

class NotRunning extends TorporError {
  constructor() {
    super('wrong_state', 'The sandbox is not running on this host.');
  }
}

/** Serves the routes that need a running guest, to callers with a ticket for that guest. */
export function guestServer(
  table: Table,
  ticketKey: KeyObject,
  hostedOf: (id: string) => HostedSandbox | undefined,
): Server {
  const secrets = secretsFromEnvironment();
  const ticketed = (c: Context): HostedSandbox => {
    const ticket = checkTicket(ticketKey, c.req.header(TICKET_HEADER) ?? '');
    if (!ticket || ticket.sandbox_id !== c.req.param('id')) {
      throw new TorporError('unauthorized', 'The host found no valid ticket for this sandbox.');
    }
    const hosted = hostedOf(ticket.sandbox_id);
    if (hosted?.ownership.epoch !== ticket.owner_epoch) throw new NotRunning();
    return hosted;
  };
  const admit = (c: Context, hosted: HostedSandbox = ticketed(c)): Admitted => {
    const visit = hosted.gate.enter();
    if (!visit) throw new NotRunning();
    visit.touch();
    // An upgraded connection ends with its socket, and any other call with its answer.
    const exchange: EventEmitter = c.env.upgrade?.request.socket ?? c.env.outgoing;
    if (!clientGone(c).aborted) exchange.once('close', hosted.gate.clients.add(c.req.header(CLIENT_HEADER)));
    const by = {
      at: Date.now(),
      actor: c.req.header(ACTOR_HEADER) ?? 'unknown',
      request_id: c.req.header('x-request-id'),
    };
    log.info('admitted a call', { request_id: by.request_id, sandbox_id: hosted.ownership.item.id, path: c.req.path });
    const record = (action: AuditedAction): void => audit(table, hosted.ownership.item.id, { ...by, ...action });
    return {
      item: hosted.ownership.item,
      visit,
      secrets,
      signal: clientGone(c),
      keyedProcessId: c.req.header(PROCESS_ID_HEADER),
      record,
    };
  };

  const app = new Hono();
  app.onError((error, c) => {
    if (clientGone(c).aborted) return new Response(null, { status: 499 });
    const answer = failure(error, { request_id: c.req.header('x-request-id'), path: c.req.path });
    if (error instanceof NotRunning) answer.headers.set(NOT_RUNNING_HEADER, '1');
    return answer;
  });
  // The gate is passed only once the body has been read, so a pause cannot fall between it and the call.
  const add: AddRoute = (contract, handler) =>
    serve(
      app,
      contract,
      (c) => ({ hosted: ticketed(c) }),
      (call) => handler({ ...call, ...admit(call.c, call.hosted) }),
    );
  processRoutes(add);
  fileRoutes(add);
  connectivityRoutes(app, { hostedOf, ticketed, admit });
  bucketRoutes(app, { ticketed, admit });

  const server = httpServer(app.fetch);
  onUpgrade(server, (request) => (asksFor(request, TUNNEL_PROTOCOL) ? upgradesTo(app.fetch) : undefined));
  // Listening for this stops Node from asking for an upload before its route has agreed to take it.
  return server.on('checkContinue', (request, response) => server.emit('request', request, response));
}
