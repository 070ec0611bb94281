// Whatever the sandbox writes, an ignored local file is not sent. These run the real engine and the real peer.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { lineFor, summaryOf } from '../../cli/sync/lines.ts';
import { eventually } from '../support/stack.ts';
import { git, lay, look, startPair } from './support.ts';

const SECRET = 'not for the sandbox';
const PROJECT = {
  '.gitignore': '*.log\n!keep.log\nprivate.*\n.env\n/config/key\nvault/\n',
  'sub/.gitignore': 'token\n',
  'sub/deep/a': 'a',
  'config/settings': 'b',
  readme: 'c',
};
const HIDDEN = ['.env', 'sub/.env', 'sub/deep/token', 'config/key', 'vault/a', 'private.log'];
const SECRETS = Object.fromEntries(HIDDEN.map((path) => [path, SECRET]));

const remove = (root, path) => fs.rmSync(join(root, path), { recursive: true });
const read = (root, path) => fs.readFileSync(join(root, path), 'utf8');
const leaked = ({ remote }) =>
  Object.entries(look(remote)).flatMap(([path, text]) => (text?.includes(SECRET) ? [path] : []));
const heldIn = ({ problems }) => problems.flatMap(({ path, heldBack }) => (heldBack ? [path] : []));
const replace = (tree) => (root) => {
  for (const path of Object.keys(tree)) fs.rmSync(join(root, path), { recursive: true, force: true });
  lay(root, tree);
};

async function agreedOn(tree, options) {
  const pair = startPair();
  lay(pair.local, tree);
  await pair.once(options);
  return pair;
}

const WRITES = [
  ['empties a .gitignore', replace({ '.gitignore': '' }), '.gitignore'],
  ['adds an exception', replace({ '.gitignore': `${PROJECT['.gitignore']}!.env\n` }), '.gitignore'],
  [
    'reorders the lines',
    replace({ '.gitignore': '*.log\nprivate.*\n.env\n/config/key\nvault/\n!keep.log\n' }),
    '.gitignore',
  ],
  ['deletes a .gitignore', (root) => remove(root, 'sub/.gitignore'), 'sub/.gitignore'],
  ['renames a .gitignore', (root) => fs.renameSync(join(root, '.gitignore'), join(root, 'old')), '.gitignore'],
  ['adds a .gitignore further down', replace({ 'sub/deep/.gitignore': '!*\n' }), 'sub/deep/.gitignore'],
  ['makes a link of a .gitignore', replace({ '.gitignore': '-> readme' }), '.gitignore'],
  ['makes a folder of a .gitignore', replace({ 'sub/.gitignore': null }), 'sub/.gitignore'],
  ['deletes a folder with its rules', (root) => remove(root, 'sub'), 'sub/.gitignore'],
  ['moves a folder', (root) => fs.renameSync(join(root, 'sub'), join(root, 'moved')), 'sub/.gitignore'],
];

describe.each(WRITES)('when the sandbox %s', (_what, write, held) => {
  test('the change is held back, and no later sync sends a file that is there or is made later', async () => {
    const pair = await agreedOn({ ...PROJECT, '.env': SECRET });
    write(pair.remote);
    expect(heldIn(await pair.once())).toEqual([held]);
    expect(leaked(pair)).toEqual([]);

    lay(pair.local, SECRETS);
    await pair.once();
    await pair.once({ mode: 'pull' });
    pair.fork();
    await pair.once();
    await pair.once({ mode: 'push', reset: true });
    expect(leaked(pair)).toEqual([]);

    // This one shares nothing with the earlier syncs but the files.
    const other = startPair();
    fs.cpSync(pair.local, other.local, { recursive: true, verbatimSymlinks: true });
    await other.once();
    expect(look(other.remote)).toHaveProperty('readme');
    expect(leaked(other)).toEqual([]);
  });
});

test.each([
  ['pull', { mode: 'pull' }],
  ['--no-gitignore', { gitignore: false }],
  ['dry run', { dryRun: true }],
])('a %s holds the change back too', async (_what, options) => {
  const pair = await agreedOn(PROJECT);
  lay(pair.remote, { '.gitignore': '' });
  expect(heldIn(await pair.once(options))).toEqual(['.gitignore']);
  expect(read(pair.local, '.gitignore')).toBe(PROJECT['.gitignore']);
});

test('rules that only hide more arrive, however they are saved', async () => {
  const pair = await agreedOn(PROJECT);
  const more = {
    '.gitignore': '\uFEFF# Tidied\r\n*.log  \r\nvault/\r\n.env\r\n\r\ndist\r\n/config/key\r\nprivate.*',
    'new/.gitignore': 'target/\n',
  };
  lay(pair.remote, more);
  expect((await pair.once()).problems).toEqual([]);
  expect(look(pair.local)).toMatchObject(more);
});

test('rules whose lines end in CR alone are not taken to hide nothing', async () => {
  const pair = startPair();
  lay(pair.local, { 'sub/.gitignore': '.env\r*.log\r', 'sub/.env': SECRET });
  expect((await pair.once()).problems).toEqual([
    { side: 'local', path: 'sub', reason: expect.stringContaining('CR alone') },
  ]);
  expect(leaked(pair)).toEqual([]);
});

test('the user is told why, and releases one version by name', async () => {
  const pair = await agreedOn({ '.gitignore': '.env\n*.key\n', '.env': 'shared later', 'a.key': SECRET });
  lay(pair.remote, { '.gitignore': '*.key\n' });
  const report = await pair.once();
  const reason = 'the sandbox\'s version drops the rule ".env", which could expose local files';
  expect(report.problems).toEqual([{ side: 'remote', path: '.gitignore', reason, heldBack: true }]);
  expect(lineFor(pair.events.find(({ type }) => type === 'problem'))).toBe(
    `Held back .gitignore: ${reason}. To allow it, sync with --release .gitignore`,
  );
  expect(summaryOf(report, false)).toContain('0 skipped, 1 held back');

  pair.events.length = 0;
  const running = pair.watch({ release: ['./.gitignore'] });
  await eventually(() => pair.events.some(({ type }) => type === 'synced'));
  expect(read(pair.remote, '.env')).toBe('shared later');
  lay(pair.remote, { '.gitignore': '' });
  await eventually(() => pair.events.some(({ heldBack }) => heldBack));
  await running.stop();
  expect(leaked(pair)).toEqual([]);
});

test('the path to release is safe to paste into a shell', () => {
  const line = lineFor({ type: 'problem', heldBack: true, side: 'remote', path: "-$(x)'/.gitignore", reason: 'why' });
  expect(line).toContain(String.raw`--release './-$(x)'\''/.gitignore'`);
});

test("the user's own edit of the rules sends what it uncovers", async () => {
  const pair = await agreedOn({ '.gitignore': 'dist/\n', 'dist/app': 'built' });
  lay(pair.local, { '.gitignore': '' });
  expect((await pair.once()).problems).toEqual([]);
  expect(read(pair.remote, 'dist/app')).toBe('built');
});

test('an exception cannot be planted for a rule that the user writes later', async () => {
  const pair = await agreedOn({ readme: '' });
  lay(pair.remote, { 'app/.gitignore': '!.env\n', 'other/.GITIGNORE': '', '.gitignore': '-> readme' });
  expect(heldIn(await pair.once())).toEqual(['.gitignore', 'app/.gitignore', 'other/.GITIGNORE']);
  lay(pair.local, { '.gitignore': '.env\n', 'app/.env': SECRET });
  await pair.once();
  expect(leaked(pair)).toEqual([]);
});

test('a file that the sandbox has had is not renamed into a .gitignore', async () => {
  const pair = await agreedOn({ ...PROJECT, ...SECRETS, notes: '!*\n' });
  fs.renameSync(join(pair.remote, 'notes'), join(pair.remote, 'config/.gitignore'));
  expect(heldIn(await pair.once())).toEqual(['config/.gitignore']);
  expect(leaked(pair)).toEqual([]);
});

test.each([
  ['a rule names a path in it', 'config', '-> public', 'config/key'],
  ['a rule names it as a folder', 'vault', '-> public', 'vault/a'],
  ['it leaves the reach of a rule', 'sub/deep', '-> ../public', 'sub/deep/token'],
  ['an exclusion names a path in it', 'etc', '-> public', 'etc/key'],
])('a link does not lead a later secret into the open, when %s', async (_how, path, link, secret) => {
  const options = { exclude: ['/etc/key'] };
  const pair = await agreedOn({ ...PROJECT, public: null }, options);
  replace({ [path]: link, harmless: '-> public' })(pair.remote);
  expect(heldIn(await pair.once(options))).toEqual([path]);
  expect(look(pair.local).harmless).toBe('-> public');
  lay(pair.local, { [secret]: SECRET });
  await pair.once(options);
  expect(leaked(pair)).toEqual([]);
});

test("what only the sandbox's rules hid stays here when it drops them, also for a fork", async () => {
  const pair = await agreedOn({ readme: '' });
  lay(pair.remote, { '.gitignore': '.env*\n!.env.example\ndata/\n' });
  lay(pair.local, { '.env': SECRET, 'data/rows': SECRET });
  await pair.once({ mode: 'push' });
  remove(pair.remote, '.gitignore');
  expect(heldIn(await pair.once())).toEqual(['.env', 'data']);
  pair.fork();
  expect(heldIn(await pair.once({ reset: true }))).toEqual(['.env', 'data']);
  expect(leaked(pair)).toEqual([]);

  expect(heldIn(await pair.once({ release: ['data'] }))).toEqual(['.env']);
  expect(leaked(pair)).toEqual(['data/rows']);
});

describe('a file cannot be made to look tracked', () => {
  async function repository(options) {
    const pair = startPair();
    lay(pair.local, { ...PROJECT, ...SECRETS, 'kept.log': 'tracked' });
    git(pair.local, 'init');
    git(pair.local, 'add', '-f', 'kept.log', '.gitignore');
    await pair.once(options);
    return pair;
  }

  function track(root, ...paths) {
    lay(root, Object.fromEntries(paths.map((path) => [path, 'from the sandbox'])));
    git(root, 'add', '-f', ...paths);
  }

  test.each(['two-way', 'pull'])("by the sandbox's own repository, in a %s sync", async (mode) => {
    const pair = await repository();
    lay(pair.local, { 'vault/project/notes': SECRET });
    git(join(pair.local, 'vault/project'), 'init');
    git(join(pair.local, 'vault/project'), 'add', '.');
    git(pair.remote, 'init');
    track(pair.remote, '.env', 'vault/a', 'vault/project/other');
    remove(pair.remote, 'vault');
    const before = look(pair.local);
    expect(heldIn(await pair.once({ mode }))).toContain('.env');
    await pair.once();
    expect(leaked(pair)).toEqual([]);
    expect(look(pair.local)).toEqual(before);
  });

  test('by an index that --include-git brings here, then or later', async () => {
    const options = { includeGit: true };
    const pair = await repository(options);
    track(pair.remote, '.env', 'later.log');
    for (const path of ['.env', 'later.log']) remove(pair.remote, path);
    lay(pair.remote, { '.git/info/exclude': '!*\n' });
    await pair.once(options);
    expect(git(pair.local, 'ls-files')).toContain('.env');
    lay(pair.local, { 'later.log': SECRET, 'kept.log': 'edited' });
    expect(heldIn(await pair.once(options))).toEqual(['.env', 'later.log']);
    expect(leaked(pair)).toEqual([]);

    const other = startPair();
    fs.cpSync(pair.local, other.local, { recursive: true });
    expect(heldIn(await other.once())).toEqual(['.env', 'later.log']);
    expect(leaked(other)).toEqual([]);
    expect(read(other.remote, 'kept.log')).toBe('edited');

    remove(other.local, '.git/.torpor-sync-trusted-v1');
    await other.once();
    expect(leaked(other)).toEqual(['.env', 'later.log']);
  });

  test('by a new repository further down, or a .git that names one', async () => {
    const options = { includeGit: true };
    const pair = await repository(options);
    const sub = join(pair.remote, 'sub');
    git(sub, 'init');
    track(sub, '.env', 'key');
    for (const path of ['.env', 'key']) remove(sub, path);
    lay(pair.remote, { 'config/.git': 'gitdir: ../sub/.git\n' });
    await pair.once(options);
    expect(heldIn(await pair.once(options)).sort()).toEqual(['config/.git', 'config/key', 'sub/.env']);
    expect(leaked(pair)).toEqual([]);
  });

  test("and the sandbox's Git settings run no program here", async () => {
    const options = { includeGit: true };
    const pair = await repository(options);
    const witness = join(pair.dir, 'ran');
    git(pair.remote, 'config', 'core.fsmonitor', `touch ${witness}; false`);
    await pair.once(options);
    await pair.once(options);
    expect(fs.existsSync(witness)).toBe(false);
    git(pair.local, 'ls-files');
    expect(fs.existsSync(witness)).toBe(true);
  });
});
