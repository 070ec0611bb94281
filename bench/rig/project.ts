// The realistic load: what an agent leaves behind after a while in a project. All of it comes from this checkout and the
// image, so nothing is fetched from outside the machine.
import { rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { run } from '../../host-agent/system/run.ts';
import { packageRoot } from '../../shared/programs.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { OUTSIDE_URL } from './outside.ts';
import type { Rig } from './rig.ts';
import { type Command, type Sandbox, script } from './sandbox.ts';

const DIR = '/root/project';
const COMMITS = 100;
/** These would double the time that the load takes to set up. */
const LEFT_OUT = ['aws-cdk-lib', 'aws-cdk', '@biomejs', '.vite', '.cache'];
const TAR_TIMEOUT_MS = 5 * MINUTE_MS;

/** Like a development server, it holds the project's sources in memory. */
const SERVER = `
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { serve } from '@hono/node-server';
import { Hono } from 'hono';

const paths = ['functions', 'shared'].flatMap((dir) => readdirSync(dir, { recursive: true }).map((path) => dir + '/' + path));
const sources = paths.filter((path) => path.endsWith('.ts')).map((path) => [path, readFileSync(path, 'utf8')]);
const app = new Hono().get('/search/:word', (c) =>
  c.json(sources.filter(([, text]) => text.includes(c.req.param('word'))).map(([path]) => path)));
serve({ fetch: app.fetch, hostname: '127.0.0.1', port: 3000 }, () => writeFileSync('/run/serving', ''));
`;

/** `ensurepip` would compile all of pip under emulation, so the environment gets the image's compiled copy. */
const SET_UP = `
mkdir ${DIR}; cd ${DIR}
wget -q -O /root/project.tar ${OUTSIDE_URL}/project.tar
tar -x --no-same-owner -f /root/project.tar
python3 -m venv --without-pip .venv
cp -a /usr/lib/python3/dist-packages/. .venv/lib/python3*/site-packages/
echo .venv >>.git/info/exclude
git add -A
git -c user.name=agent -c user.email=agent@example.com commit -qm 'Add a server'
echo >>README.md
sync
rm /root/project.tar`;

/** The set-up runs none of these. Each is short, since one that computes for long would hide the resume. */
export const PROJECT_COMMANDS: Record<string, Command> = {
  git: { cmd: 'git', args: ['-C', DIR, 'status', '--short'] },
  python: { cmd: `${DIR}/.venv/bin/python`, args: ['-c', 'import pip._vendor.packaging.requirements'] },
  curl: { cmd: 'curl', args: ['-fsS', 'http://127.0.0.1:3000/search/lease'] },
  grep: { cmd: 'grep', args: ['-rl', 'checkpoint', `${DIR}/functions`, `${DIR}/docs`] },
  node: { cmd: 'node', args: ['-e', `require('${DIR}/node_modules/commander')`] },
};

/** Gives a new sandbox a git repository, `node_modules`, a Python environment, a deleted download and a running server. */
export async function loadProject(rig: Rig, sandbox: Sandbox): Promise<void> {
  const [clone, archive] = [join(rig.diskDir, 'project'), join(rig.diskDir, 'project.tar')];
  // Under sudo, the checkout belongs to another user.
  const git = ['-c', 'safe.directory=*', 'clone', '--quiet', '--depth', `${COMMITS}`];
  await run('git', [
    ...git,
    '--upload-pack',
    'git -c safe.directory=* upload-pack',
    pathToFileURL(packageRoot()).href,
    clone,
  ]);
  await writeFile(join(clone, 'server.mjs'), SERVER);
  const excluded = LEFT_OUT.map((name) => `--exclude=node_modules/${name}`);
  await run('tar', ['-cf', archive, ...excluded, '-C', clone, '.', '-C', packageRoot(), 'node_modules'], {
    timeoutMs: TAR_TIMEOUT_MS,
  });
  await sandbox.exec(script(SET_UP));
  await Promise.all([rm(clone, { recursive: true }), rm(archive)]);
  await sandbox.spawn(script(`cd ${DIR}; exec node server.mjs`));
  await sandbox.waitForFile('/run/serving');
}
