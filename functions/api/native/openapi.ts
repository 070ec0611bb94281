import assert from 'node:assert';
import { z } from 'zod';
import { NDJSON } from '../../../shared/http/answers.ts';
import type { Route } from '../../../shared/http/route.ts';
import { KEY_FORMAT, KEY_HEADER } from '../http/idempotency/once.ts';

type Json = Record<string, unknown>;

const FILE = { 'application/octet-stream': { schema: { type: 'string', format: 'binary' } } };

const IDEMPOTENCY_KEY = {
  name: KEY_HEADER,
  in: 'header',
  description: 'Makes the request happen once, however often it is repeated within 24 hours.',
  schema: { type: 'string', pattern: KEY_FORMAT.source },
};

const Problem = z.looseObject({ code: z.string(), message: z.string() });
const Fail = z.object({ status: z.literal('fail'), data: Problem }).meta({ id: 'Fail' });
const ServerError = z
  .object({ status: z.literal('error'), message: z.string(), code: z.int(), data: Problem })
  .meta({ id: 'ServerError' });

/** An OpenAPI 3.1 document, from the very schemas that check the requests. */
export function openApiDocument(routes: readonly Route[]): Json {
  const schemas: Json = {};
  const convert = (schema: z.ZodType): Json => {
    // Inside an array, a schema that has an id comes out as a reference to its definition.
    const text = JSON.stringify(z.toJSONSchema(z.array(schema), { io: 'input' }));
    const { items, $defs } = JSON.parse(text.replaceAll('#/$defs/', '#/components/schemas/'));
    for (const [id, definition] of Object.entries($defs ?? {})) {
      schemas[id] ??= definition;
      assert.deepEqual(schemas[id], definition, `Two schemas have the id ${id}.`);
    }
    return items;
  };
  const json = (schema: z.ZodType): Json => ({ 'application/json': { schema: convert(schema) } });

  const parameters = ({ path, query, once }: Route): Json[] => {
    const inPath = [...path.matchAll(/:(\w+)/g)].map(([, name]) => ({ name, in: 'path', required: true }));
    const { properties = {}, required = [] } = (query ? convert(query) : {}) as {
      properties?: Json;
      required?: string[];
    };
    return [
      ...inPath.map((parameter) => ({ ...parameter, schema: { type: 'string' } })),
      ...(once ? [IDEMPOTENCY_KEY] : []),
      ...Object.entries(properties).map(([name, schema]) => ({
        name,
        in: 'query',
        required: required.includes(name),
        schema,
      })),
    ];
  };

  const operation = (route: Route): Json => {
    const content = {
      ...(route.data && json(z.object({ status: z.literal('success'), data: route.data }))),
      ...(route.frame && { [NDJSON]: { schema: convert(route.frame) } }),
      ...(route.download && FILE),
    };
    return {
      summary: route.summary,
      description: route.access === 'operator' ? 'Needs an operator key.' : undefined,
      security: route.access === 'anyone' ? [] : undefined,
      parameters: parameters(route),
      requestBody: route.upload ? { content: FILE } : route.body && { content: json(route.body) },
      responses: {
        200: { description: 'Done', content },
        202: route.mayAccept && { description: 'Still under way', content },
        '4XX': { description: 'Refused; nothing changed', content: json(Fail) },
        '5XX': { description: 'Failed', content: json(ServerError) },
      },
    };
  };

  const paths: Record<string, Json> = {};
  for (const route of routes) {
    const path = route.path.replace(/:(\w+)/g, '{$1}');
    paths[path] = { ...paths[path], [route.method.toLowerCase()]: operation(route) };
  }
  return {
    openapi: '3.1.0',
    info: { title: 'Torpor', version: '1', description: 'Persistent microVM sandboxes for AI agents.' },
    security: [{ apiKey: [] }],
    paths,
    components: { schemas, securitySchemes: { apiKey: { type: 'apiKey', in: 'header', name: 'X-Api-Key' } } },
  };
}
