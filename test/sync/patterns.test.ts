import { spawnSync } from 'node:child_process';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { Folder } from '../../sync/folder/folder.ts';
import { IgnoreRules } from '../../sync/ignore-rules.ts';
import { weakeningOf } from '../../sync/rule-changes.ts';
import { lay, scratch } from './support.ts';

const FILTER = { exclude: [], gitignore: true, includeGit: false };
const FILES = ['a.c', 'b ', 'é', '#a', '!', '[a]', 'A1', '-'];
const FOLDERS = ['', 'a/', 'b/', 'a/a/', 'a/b/', 'a/b/ab/'];
const ATOMS = [
  'a',
  'b',
  '.c',
  'é',
  '*',
  '?',
  '[ab]',
  '[!a]',
  '[a-b]',
  '[]a-]',
  '[[:upper:]]',
  '[',
  '\\',
  '\\ ',
  '\\#',
  '\\!',
  ' ',
  '#',
];

// Git's reading of two stars beside other characters depends on what comes before them.
const name = fc.array(fc.constantFrom(...ATOMS), { minLength: 1, maxLength: 2 }).map((atoms) => atoms.join(''));
const line = fc
  .tuple(
    fc.constantFrom('', '', '!', '/', '!/'),
    fc.array(fc.oneof(name, fc.constantFrom('a', 'b', '*', '**')), { minLength: 1, maxLength: 3 }),
    fc.constantFrom('', '', '/', '\r', ' '),
  )
  .map(([start, names, end]) => start + names.join('/') + end)
  .filter((text) => !text.includes('\\/') && !/\[[^\]]*\/.*\]/.test(text));
const rules = fc
  .tuple(fc.constantFrom('', '\uFEFF'), fc.array(line, { maxLength: 6 }))
  .map(([mark, lines]) => `${mark}${lines.join('\n')}\n`);

test('a scan leaves out exactly what Git does', async () => {
  const root = scratch();
  const env = { PATH: process.env.PATH, GIT_CONFIG_NOSYSTEM: '1' };
  const git = (...args) => spawnSync('git', args, { cwd: root, env, encoding: 'utf8' });
  expect(git('init').status).toBe(0);
  lay(root, Object.fromEntries(FOLDERS.flatMap((folder) => FILES.map((file) => [folder + file, '']))));

  const property = fc.asyncProperty(rules, rules, async (top, nested) => {
    lay(root, { '.gitignore': top, 'a/.gitignore': nested });
    const { rows } = await new Folder(root, { filter: FILTER }).scan(['']);
    const files = rows.flatMap(([path, { kind }]) => (kind === 'file' ? [path] : []));
    const listed = git('ls-files', '-z', '--others', '--exclude-standard').stdout.split('\0').slice(0, -1);
    expect(files.sort()).toEqual(listed.sort());
  });
  await fc.assert(property, { seed: 1, numRuns: Number(process.env.TORPOR_SYNC_PATTERNS ?? 200) });
});

test('an edit that is let through hides all that was hidden, whatever the folder above hides', () => {
  const lines = fc.array(fc.constantFrom('a', '*', '*.c', 'b/', '/a/b', '!a', '!a.c', '!*/', '!b', '#', 'a '), {
    maxLength: 5,
  });
  const edits = fc.tuple(lines, lines).chain(([kept, added]) => {
    const pool = [...kept, ...added.slice(0, 2)];
    return fc.tuple(fc.constant(kept), fc.shuffledSubarray(pool, { minLength: kept.length }));
  });
  const paths = FOLDERS.flatMap((folder) => [...FILES, 'a', 'b'].map((file) => `top/${folder}${file}`));
  const hidden = (above, own) => {
    const ignored = new IgnoreRules(FILTER);
    ignored.add('', above.join('\n'));
    ignored.add('top', own.join('\n'));
    return paths.filter((path) => ignored.hides(path));
  };
  const property = fc.property(lines, edits, (above, [before, after]) => {
    fc.pre(weakeningOf(before.join('\n'), after.join('\n')) === undefined);
    expect(hidden(above, after)).toEqual(expect.arrayContaining(hidden(above, before)));
  });
  fc.assert(property, { seed: 1, numRuns: 1000 });
});

test('patterns that would stall a regular expression are answered', () => {
  const ignored = new IgnoreRules(FILTER);
  ignored.add('', `${'*a'.repeat(40)}*b\n${'**/a/'.repeat(40)}b`);
  for (const stem of ['a'.repeat(250), 'a/'.repeat(500)]) {
    expect([ignored.ignores(`${stem}c`, false), ignored.ignores(`${stem}b`, false)]).toEqual([false, true]);
  }
});
