import type { Call, Handler, Route } from '../../../shared/http/route.ts';
import type { Caller } from '../../control/caller.ts';

export interface ApiEnv {
  Variables: { requestId: string };
}

/** What a runtime that freezes its process between requests gives the app, for work that goes on after an answer. */
export interface AfterAnswer {
  afterAnswer?(work: Promise<void>): void;
}

/**
 * Adds a route to the app and to `/openapi.json`. One with `readEarly` is in a hurry. That function begins its first
 * reads, and may be called before the caller's credential has been checked. The handler never is.
 */
export type AddRoute<Admitted = { caller: Caller }> = <Query, Body, Data>(
  contract: Route<Query, Body, Data>,
  handler: Handler<Admitted, Query, Body, Data>,
  readEarly?: (call: Call<Query, Body> & Admitted) => void,
) => void;
