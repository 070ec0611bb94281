import type { Context, Env, Hono } from 'hono';
import type { z } from 'zod';
import { success } from './answers.ts';
import { parseInput, readJson } from './input.ts';

/** One route's contract. It checks requests, types the handler, and is what `/openapi.json` is made from. */
export interface Route<Query = unknown, Body = unknown, Data = unknown> {
  method: 'GET' | 'POST' | 'PUT' | 'PATCH' | 'DELETE';
  path: string;
  summary: string;
  /** @default 'account' */
  access?: 'anyone' | 'account' | 'operator';
  query?: z.ZodType<Query>;
  body?: z.ZodType<Body>;
  /** The request's body is a file. */
  upload?: true;
  /** The `data` of a successful answer. */
  data?: z.ZodType<Data>;
  /**
   * It honours `Idempotency-Key`. After an attempt that was cut short, a `resumable` handler runs again and finds what
   * that one did. An `unrepeatable` one cannot, so the retry is refused.
   */
  once?: 'resumable' | 'unrepeatable';
  /** It answers 202 when the outcome is not there in time. */
  mayAccept?: true;
  /** One line of an NDJSON answer. */
  frame?: z.ZodType;
  /** The answer's body is a file. */
  download?: true;
}

export interface Call<Query, Body> {
  c: Context;
  query: Query;
  body: Body;
  param: (name: string) => string;
}

export type Handler<Admitted, Query, Body, Data> = (
  call: Call<Query, Body> & Admitted,
) => Promise<NoInfer<Data> | Response> | NoInfer<Data> | Response;

export function route<Query, Body, Data>(contract: Route<Query, Body, Data>): Route<Query, Body, Data> {
  return contract;
}

/** Reads a request's input, and checks it against the contract. */
export async function readCall<Query, Body>(c: Context, contract: Route<Query, Body>): Promise<Call<Query, Body>> {
  const query = (contract.query && parseInput(contract.query, c.req.query(), 'query')) as Query;
  const body = (contract.body && parseInput(contract.body, await readJson(c), 'body')) as Body;
  return { c, query, body, param: (name) => c.req.param(name) ?? '' };
}

/** Wraps what a handler gave in the envelope, unless it is a whole answer. */
export function answerOf(result: unknown): Response {
  return result instanceof Response ? result : success(result);
}

/** Serves a route. `admit` runs before any input is read, and what it gives is passed on to the handler. */
export function serve<E extends Env, Admitted, Query, Body, Data>(
  app: Hono<E>,
  contract: Route<Query, Body, Data>,
  admit: (c: Context<E>) => Promise<Admitted> | Admitted,
  handler: Handler<Admitted, Query, Body, Data>,
): void {
  app.on(contract.method, contract.path, async (c: Context<E>) => {
    const admitted = await admit(c);
    return answerOf(await handler({ ...admitted, ...(await readCall(c, contract)) }));
  });
}
