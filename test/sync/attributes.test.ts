// Permissions and modification times, the times as the real `make` sees them.
import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { eventually } from '../support/stack.ts';
import { lay, look, startPair } from './support.ts';

const DIRECTIONS = [
  ['local', 'remote'],
  ['remote', 'local'],
];
const NONE = { local: 0, remote: 0 };
const LONG_AGO_MS = Date.UTC(2020, 1, 2, 3, 4, 5, 250);

const modesOf = (root, paths) =>
  Object.fromEntries(paths.map((path) => [path, (fs.statSync(join(root, path)).mode & 0o7777).toString(8)]));
const expectModes = (root, modes) => expect(modesOf(root, Object.keys(modes))).toEqual(modes);
const timeOf = (root, path) => fs.statSync(join(root, path)).mtimeMs;
const date = (root, path, ms) => fs.utimesSync(join(root, path), ms / 1000, ms / 1000);

function chmod(root, modes) {
  for (const [path, mode] of Object.entries(modes)) fs.chmodSync(join(root, path), mode);
}

/** Builds, and gives the output. */
function make(root, output = 'out') {
  execFileSync('make', { cwd: root, stdio: 'pipe' });
  return fs.readFileSync(join(root, output), 'utf8');
}

async function agreedOn(tree, side = 'local') {
  const pair = startPair();
  lay(pair[side], tree);
  await pair.once();
  return pair;
}

describe.each(DIRECTIONS)('from %s to %s', (from, to) => {
  test('permissions arrive, and later changes to them follow', async () => {
    const pair = startPair();
    lay(pair[from], { 'keys/id': 'key', large: Buffer.alloc(2 ** 20 + 1), tool: '', 'dir/a': 'a', b: 'b' });
    const first = { keys: '700', 'keys/id': '600', large: '444', tool: '750' };
    chmod(pair[from], first);
    await pair.once();
    expectModes(pair[to], first);

    lay(pair[from], { b: 'edited' });
    fs.renameSync(join(pair[from], 'dir/a'), join(pair[from], 'dir/moved'));
    const second = { dir: '750', 'dir/moved': '640', b: '600', large: '644', tool: '700' };
    chmod(pair[from], second);
    await pair.once();
    for (const side of [from, to]) expectModes(pair[side], { ...first, ...second });
    expect((await pair.once()).changes).toEqual(NONE);
  });

  test('set-id and sticky bits do not', async () => {
    const pair = startPair();
    lay(pair[from], { 'dir/tool': '' });
    chmod(pair[from], { dir: '3755', 'dir/tool': '6755' });
    await pair.once();
    expectModes(pair[to], { dir: '755', 'dir/tool': '755' });
  });

  test('where the sides differ at first, or both change, the more private permissions win', async () => {
    const pair = startPair();
    for (const side of [from, to]) lay(pair[side], { key: '', both: '', shared: '' });
    chmod(pair[from], { key: '600', shared: '664' });
    await pair.once();
    chmod(pair[from], { both: '640' });
    chmod(pair[to], { both: '755' });
    await pair.once();
    expectModes(pair[from], { key: '600', both: '750', shared: '664' });
    expectModes(pair[to], { key: '600', both: '750', shared: '644' });
  });

  test('new files keep their times, so a built tree needs no build', async () => {
    const pair = startPair();
    lay(pair[from], { Makefile: 'out: dir/src\n\tcp $< $@\n', 'dir/src': 'one', out: 'built before' });
    date(pair[from], 'dir/src', LONG_AGO_MS);
    date(pair[from], 'out', LONG_AGO_MS + 1);
    await pair.once();
    expect(timeOf(pair[to], 'dir/src')).toBeCloseTo(LONG_AGO_MS, 1);
    expect(make(pair[to])).toBe('built before');

    lay(pair[from], { later: '' });
    date(pair[from], 'later', LONG_AGO_MS);
    await pair.once();
    expect(timeOf(pair[to], 'later')).toBeCloseTo(LONG_AGO_MS, 1);
  });

  describe('make builds a changed source', () => {
    const IGNORED = { '.gitignore': 'out\n', Makefile: 'out: $(wildcard *.c)\n\tcat $^ > $@\n', 'a.c': 'one' };
    const SYNCED = { Makefile: 'out: a.c\n\tcp $< $@\n', 'a.c': 'one' };

    test.each([
      ['edited', (root) => lay(root, { 'a.c': 'two' }), 'two'],
      ['added', (root) => lay(root, { 'b.c': 'two' }), 'onetwo'],
      ['renamed into the build', (root) => fs.renameSync(join(root, 'spare'), join(root, 'b.c')), 'onetwo'],
    ])('that was %s before the other side built the old ones', async (_how, change, built) => {
      const pair = await agreedOn({ ...IGNORED, spare: 'two' }, from);
      change(pair[from]);
      expect(make(pair[to])).toBe('one');
      await pair.once();
      expect(make(pair[to])).toBe(built);
    });

    test('whose output is outside the folder, on a machine whose clock is behind', async () => {
      const pair = await agreedOn({ Makefile: '../out: a.c\n\tcp $< $@\n', 'a.c': 'one' }, from);
      make(pair[to], '../out');
      lay(pair[from], { 'a.c': 'two' });
      date(pair[from], 'a.c', LONG_AGO_MS);
      await pair.once();
      expect(make(pair[to], '../out')).toBe('two');
    });

    test('after its output came from a machine whose clock is ahead', async () => {
      const pair = startPair();
      lay(pair[from], { ...SYNCED, out: 'one' });
      date(pair[from], 'out', Date.now() + 3_600_000);
      await pair.once();
      lay(pair[to], { 'a.c': 'two' });
      expect(make(pair[to])).toBe('two');
    });

    test('that arrives together with its stale output, and does not build one that is up to date', async () => {
      const pair = await agreedOn({ ...SYNCED, out: '' }, from);
      lay(pair[from], { out: 'stale', 'a.c': 'two' });
      date(pair[from], 'out', LONG_AGO_MS);
      await pair.once();
      expect(make(pair[to])).toBe('two');

      await pair.once();
      lay(pair[from], { out: 'built there', 'a.c': 'three' });
      date(pair[from], 'a.c', LONG_AGO_MS);
      await pair.once();
      expect(make(pair[to])).toBe('built there');
    });

    test("on both sides, when it crosses the other side's output, round after round", async () => {
      const pair = await agreedOn(SYNCED, from);
      for (const version of ['two', 'three', 'four']) {
        fs.rmSync(join(pair[to], 'out'), { force: true });
        lay(pair[to], { out: `built before ${version}` });
        lay(pair[from], { 'a.c': version });
        await pair.once();
        expect([make(pair[from]), make(pair[to])]).toEqual([version, version]);
        expect((await pair.once()).conflicts).toEqual([]);
      }
    });

    test('that was only touched, but not one whose time was put back', async () => {
      const pair = await agreedOn(IGNORED, from);
      lay(pair[to], { out: 'stale' });
      date(pair[from], 'a.c', Date.now() + 1000);
      await pair.once();
      expect(pair.events).toContainEqual({ type: 'change', side: to, action: 'touch', path: 'a.c' });
      date(pair[from], 'a.c', LONG_AGO_MS);
      expect((await pair.once()).changes).toEqual(NONE);
      expect(make(pair[to])).toBe('one');
    });

    test('during a sync that watches', async () => {
      const pair = await agreedOn(IGNORED, from);
      lay(pair.dir, { 'b.c': 'two' });
      pair.events.length = 0;
      const running = pair.watch();
      await eventually(() => pair.events.some(({ type }) => type === 'synced'));
      make(pair[to]);
      fs.renameSync(join(pair.dir, 'b.c'), join(pair[from], 'b.c'));
      await eventually(() => pair.events.some(({ path }) => path === 'b.c'));
      await running.stop();
      expect(make(pair[to])).toBe('onetwo');
    });
  });
});

test('the sandbox opens nothing here to other users, and its own permissions stay', async () => {
  const pair = startPair();
  lay(pair.local, { 'keys/id': 'key' });
  chmod(pair.local, { keys: '700', 'keys/id': '600' });
  await pair.once();
  lay(pair.remote, { 'keys/id': 'edited', 'open/file': '' });
  const wide = { keys: '777', 'keys/id': '666', open: '777', 'open/file': '666' };
  chmod(pair.remote, wide);
  await pair.once();
  lay(pair.local, { 'open/file': 'edited' });
  await pair.once();
  expectModes(pair.local, { keys: '700', 'keys/id': '600', open: '755', 'open/file': '644' });
  expectModes(pair.remote, wide);
  expect(look(pair.local)).toEqual(look(pair.remote));
  expect((await pair.once()).changes).toEqual(NONE);
});
