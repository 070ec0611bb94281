// Files that Git tracks are carried even if a `.gitignore` matches them. The repositories are made by the real Git.
import * as fs from 'node:fs';
import { join } from 'node:path';
import { expect, test, vi } from 'vitest';
import { eventually } from '../support/stack.ts';
import { git, lay, look, startPair } from './support.ts';

const TRACKED = { '.gitignore': '*.log\ndist/\n', 'kept é.log': '1', 'dist/lib/app.js': '2', readme: '3' };
const UNTRACKED = { 'other.log': '', 'dist/lib/app.map': '', 'dist/cache/x': '' };
const CARRIED = { ...TRACKED, dist: null, 'dist/lib': null };

function repository(root, ...flags) {
  lay(root, { ...TRACKED, ...UNTRACKED });
  git(root, 'init', ...flags);
  git(root, 'add', '-f', ...Object.keys(TRACKED));
  git(root, 'commit', '-m', 'First');
}

test.each([
  ['local', 'remote'],
  ['remote', 'local'],
])('from a %s repository they arrive alone, and follow edits and deletions', async (from, to) => {
  const pair = startPair();
  repository(pair[from]);
  expect((await pair.once()).problems).toEqual([]);
  expect(look(pair[to])).toEqual(CARRIED);
  expect((await pair.once()).changes).toEqual({ local: 0, remote: 0 });

  lay(pair[from], { 'dist/lib/app.js': 'edited' });
  fs.rmSync(join(pair[from], 'kept é.log'));
  expect((await pair.once()).problems).toEqual([]);
  expect(look(pair[to])).toEqual({ ...CARRIED, 'dist/lib/app.js': 'edited', 'kept é.log': undefined });
});

test("the sandbox's edit of one comes back, and what it builds beside it does not", async () => {
  const pair = startPair();
  repository(pair.local);
  await pair.once();
  lay(pair.remote, { 'dist/lib/app.js': 'rebuilt', 'dist/lib/new.js': '' });
  await pair.once();
  expect(git(pair.local, 'status', '--short')).toBe(' M dist/lib/app.js\n');
  expect(look(pair.local)).not.toHaveProperty(['dist/lib/new.js']);
});

test("by tracking an ignored path, a sandbox cannot write, replace or delete it in the user's repository", async () => {
  const pair = startPair();
  repository(pair.local);
  await pair.once();
  const [added, replaced, deleted] = ['dist/cache/tool', 'dist/cache/x', 'other.log'];
  lay(pair.remote, { [added]: 'new', [replaced]: '', [deleted]: '' });
  git(pair.remote, 'init');
  git(pair.remote, 'add', '-f', added, replaced, deleted);
  await pair.once();
  lay(pair.remote, { [replaced]: 'changed' });
  fs.rmSync(join(pair.remote, deleted));
  const { problems } = await pair.once();
  expect(problems.map(({ path, heldBack }) => [path, heldBack]).sort()).toEqual(
    [added, replaced, deleted].map((path) => [path, true]),
  );
  expect([added, replaced, deleted].map((path) => look(pair.local)[path])).toEqual([undefined, '', '']);
  await pair.once({ release: [added] });
  expect(look(pair.local)[added]).toBe('new');
});

test('a program that the sandbox has put on the PATH is not taken for Git', async ({ onTestFinished }) => {
  const pair = startPair();
  repository(pair.local);
  lay(pair.remote, { 'bin/git': `#!/bin/sh\n: >${pair.local}/ran` });
  fs.chmodSync(join(pair.remote, 'bin/git'), 0o755);
  await pair.once();
  vi.stubEnv('PATH', `${pair.local}/bin:${process.env.PATH}`);
  onTestFinished(() => vi.unstubAllEnvs());
  expect((await pair.once()).problems).toEqual([]);
  expect(Object.keys(look(pair.local)).filter((path) => /git$|ran$/.test(path) && path !== '.git')).toEqual([
    'bin/git',
  ]);
});

test('a local edit of one that only the sandbox tracks waits to be released', async () => {
  const pair = startPair();
  repository(pair.remote);
  await pair.once();
  const path = 'dist/lib/app.js';
  lay(pair.local, { [path]: 'edited' });
  const reason = "it is ignored, and only the sandbox's Git tracks it";
  expect((await pair.once()).problems).toEqual([{ side: 'local', path, reason, heldBack: true }]);
  expect(look(pair.remote)[path]).toBe('2');
  expect((await pair.once({ release: [path] })).problems).toEqual([]);
  expect(look(pair.remote)[path]).toBe('edited');
});

test.each([
  ['a split index of version 4', [], (root) => git(root, 'update-index', '--split-index', '--index-version=4')],
  ['SHA-256', ['--object-format=sha256'], () => {}],
  ['its Git folder elsewhere', ['--separate-git-dir=../elsewhere'], () => {}],
])('a repository with %s is read', async (_what, flags, change) => {
  const pair = startPair();
  repository(pair.local, ...flags);
  change(pair.local);
  await pair.once();
  expect(look(pair.remote)).toEqual(CARRIED);
});

test('so is one that the folder lies in, one further down, and a submodule in an ignored folder', async () => {
  const pair = startPair();
  const library = join(pair.dir, 'library');
  repository(library);
  repository(join(pair.local, 'nested'));
  lay(pair.local, { '.gitignore': '*.log\nvendor/\n', 'top.log': '', 'other.log': '' });
  git(pair.dir, 'init');
  git(pair.local, 'add', '-f', 'top.log');
  git(pair.local, 'submodule', 'add', '-f', library, 'vendor/library');
  await pair.once();
  const files = Object.entries(look(pair.remote)).flatMap(([path, text]) => (text === null ? [] : [path]));
  const inside = (folder) => Object.keys(TRACKED).map((path) => `${folder}/${path}`);
  expect(files.sort()).toEqual(['.gitignore', 'top.log', ...inside('nested'), ...inside('vendor/library')].sort());
});

test('--exclude still wins, and an index that cannot be read is reported and deletes nothing', async () => {
  const pair = startPair();
  repository(pair.local);
  await pair.once({ exclude: ['*.log'] });
  const tree = { ...CARRIED, 'kept é.log': undefined };
  expect(look(pair.remote)).toEqual(tree);
  lay(pair.local, { '.git/index': 'damaged' });
  const reason = expect.stringContaining('its tracked files cannot be listed: fatal:');
  expect((await pair.once()).problems).toEqual([{ side: 'local', path: '.git', reason }]);
  expect(look(pair.remote)).toEqual(tree);
});

test('a sync that watches follows the index', async () => {
  const pair = startPair();
  repository(pair.local);
  const running = pair.watch();
  await eventually(() => pair.events.some(({ type }) => type === 'synced'));
  git(pair.local, 'rm', '--cached', 'kept é.log');
  git(pair.local, 'add', '-f', 'dist/cache/x');
  await eventually(() => fs.existsSync(join(pair.remote, 'dist/cache/x')));
  lay(pair.local, { 'kept é.log': 'private now', 'dist/cache/x': 'edited' });
  await eventually(() => fs.readFileSync(join(pair.remote, 'dist/cache/x'), 'utf8') === 'edited');
  await running.stop();
  expect(look(pair.remote)['kept é.log']).toBe('1');
});
