import type { Handler, Route } from '../../../shared/http/route.ts';
import type { Caller } from '../../control/caller.ts';

export interface ApiEnv {
  Variables: { requestId: string };
}

/** Adds a route to the app and to `/openapi.json`. */
export type AddRoute<Admitted = { caller: Caller }> = <Query, Body, Data>(
  contract: Route<Query, Body, Data>,
  handler: Handler<Admitted, Query, Body, Data>,
) => void;
