// The console's routes as the build makes them, at the edge and behind a gateway's stage.
import { Hono } from 'hono';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { serveConsole } from '../../functions/api/native/console.ts';
import { consoleFiles } from '../../scripts/console.mjs';
import { failure } from '../../shared/http/answers.ts';

const app = new Hono().onError((error) => failure(error, {}));
serveConsole(app);

beforeAll(async () => vi.stubGlobal('CONSOLE_FILES_JSON', JSON.stringify(await consoleFiles())));
afterAll(() => vi.unstubAllGlobals());

/** Follows redirects as a browser does, through a gateway that takes `stage` off the path. */
async function visit(url, stage) {
  expect(url.pathname.startsWith(stage)).toBe(true);
  const env = stage ? { requestContext: { path: url.pathname } } : {};
  const response = await app.request(url.pathname.slice(stage.length) || '/', {}, env);
  const next = response.headers.get('location');
  return next ? visit(new URL(next, url), stage) : { url, response };
}

test.each(['', '/live'].flatMap((stage) => ['', '/', '/console', '/console/'].map((path) => [stage, path])))(
  'under "%s", "%s" leads to the page and its files',
  async (stage, path) => {
    const { url, response } = await visit(new URL(`https://torpor.test${stage}${path}`), stage);
    expect(url.pathname).toBe(`${stage}/console`);
    expect(response.headers.get('content-security-policy')).toMatch(/^default-src 'none'; script-src 'self';/);
    expect(response.headers.get('cache-control')).toBe('no-cache');
    const links = [...(await response.text()).matchAll(/(?:href|src)="([^"]+)"/g)];
    const files = await Promise.all(links.map(([, link]) => visit(new URL(link, url), stage)));
    expect(files.map((file) => file.response.headers.get('content-type').split(';')[0])).toEqual([
      'image/svg+xml',
      'text/css',
      'text/javascript',
    ]);
  },
);

test.each(['index.html', 'missing.js', '..%2Fpackage.js', '__proto__'])('has no file %s', async (name) => {
  expect((await app.request(`/console/${name}`)).status).toBe(404);
});
