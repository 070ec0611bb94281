// The console's files. Every link to and between them is relative, because a gateway may put a prefix before all paths.
import type { Context, Hono } from 'hono';
import { TorporError } from '../../../shared/errors.ts';
import type { ApiEnv } from '../http/context.ts';

/** Text by file name. The build puts it here, so it is missing where the API runs from source. */
declare const CONSOLE_FILES_JSON: string | undefined;
let parsed: Record<string, string> | undefined;

const TYPES: Record<string, string> = {
  html: 'text/html',
  js: 'text/javascript',
  css: 'text/css',
  svg: 'image/svg+xml',
};

const POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  // The terminal writes its colours as inline styles. They can load nothing from elsewhere, and no markup gets in.
  "style-src 'self' 'unsafe-inline'",
  "img-src 'self'",
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
  "trusted-types 'none'",
];

/** A guest's preview can be on a subdomain of this host. These keep it from the console's window and process. */
const HEADERS = {
  'Content-Security-Policy': POLICY.join('; '),
  'Cross-Origin-Opener-Policy': 'same-origin',
  'Cross-Origin-Resource-Policy': 'same-origin',
  'Origin-Agent-Cluster': '?1',
  'Referrer-Policy': 'no-referrer',
};

function file(name: string, caching: string): Response {
  parsed ??= JSON.parse(typeof CONSOLE_FILES_JSON === 'undefined' ? '{}' : CONSOLE_FILES_JSON) as Record<
    string,
    string
  >;
  if (!Object.hasOwn(parsed, name)) throw new TorporError('not_found', 'The console has no such file.');
  const type = `${TYPES[name.slice(name.lastIndexOf('.') + 1)]}; charset=utf-8`;
  return new Response(parsed[name], { headers: { ...HEADERS, 'Content-Type': type, 'Cache-Control': caching } });
}

/** The path as the browser has it. API Gateway takes the stage off the one that is routed. */
function browserPath(c: Context): string {
  return c.env?.requestContext?.path ?? c.req.path;
}

export function serveConsole(app: Hono<ApiEnv>): void {
  app.get('/', (c) => {
    const stage = browserPath(c).split('/').at(-1);
    return c.redirect(stage ? `./${stage}/console` : 'console');
  });
  app.on('GET', ['/console', '/console/'], (c) =>
    browserPath(c).endsWith('/') ? c.redirect('../console') : file('index.html', 'no-cache'),
  );
  app.get('/console/:name{.+\\.(?:js|css|svg)}', (c) => file(c.req.param('name'), 'max-age=31536000, immutable'));
}
