// A change that a folder has answered for is on its disk. Both sides use this same `Folder`, here in this process, so
// that the order of its system calls can be seen.
import * as fs from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { expect, test, vi } from 'vitest';
import { Folder } from '../../sync/folder/folder.ts';
import { lay, scratch, startPair } from './support.ts';

/** What has changed since it was last flushed: files by their contents, and folders by their names. */
const disk = vi.hoisted(() => ({ unflushed: new Set(), renamedUnflushed: [], failure: undefined }));

vi.mock('node:fs', async (original) => {
  const real = await original();
  const pathOf = (fd) => real.readlinkSync(`/proc/self/fd/${fd}`);
  const changing =
    (name, changedBy) =>
    (...args) => {
      const changed = changedBy(...args);
      const result = real[name](...args);
      for (const path of changed) disk.unflushed.add(resolve(path));
      return result;
    };
  const removal = (path) => {
    disk.unflushed.delete(resolve(path));
    return [dirname(path)];
  };
  return {
    ...real,
    writeSync: changing('writeSync', (fd) => [pathOf(fd)]),
    mkdirSync: changing('mkdirSync', (path) => [dirname(path)]),
    unlinkSync: changing('unlinkSync', removal),
    rmdirSync: changing('rmdirSync', removal),
    renameSync: changing('renameSync', (from, to) => {
      if (disk.unflushed.has(from) && real.lstatSync(from).isFile()) disk.renamedUnflushed.push(to);
      const inside = [...disk.unflushed].filter((path) => `${path}/`.startsWith(`${from}/`));
      for (const path of inside) disk.unflushed.delete(path);
      return [dirname(from), dirname(to), ...inside.map((path) => to + path.slice(from.length))];
    }),
    fsync(fd, done) {
      if (disk.failure) return done(disk.failure);
      disk.unflushed.delete(pathOf(fd));
      real.fsync(fd, done);
    },
  };
});

test('every write, rename, move and delete is flushed before it is reported', async () => {
  const pair = startPair();
  lay(pair.remote, { 'from/moved': 'moved', 'from/stays': '', 'deleted/a': 'a', 'edits/b': 'b', 'links/c': 'c' });
  await pair.once();
  fs.rmSync(join(pair.remote, 'deleted'), { recursive: true });
  lay(pair.remote, { 'edits/b': 'edited', 'new/deep/made': 'made', 'new/other': null, 'links/d': '-> c' });
  fs.renameSync(join(pair.remote, 'from/moved'), join(pair.remote, 'new/other/moved'));
  disk.unflushed.clear();

  const actions = new Set();
  const unflushed = new Set();
  const onEvent = ({ type, action }) => {
    if (type !== 'change') return;
    actions.add(action);
    for (const path of disk.unflushed) if (path.startsWith(pair.local)) unflushed.add(path);
  };
  await pair.once({ onEvent });
  expect([...actions].sort()).toEqual(['create', 'delete', 'rename', 'update']);
  expect([...unflushed]).toEqual([]);
  expect(disk.renamedUnflushed).toEqual([]);
});

test("a commit flushes by itself, as the sandbox's side needs, and fails if the disk does", async () => {
  const root = scratch();
  lay(root, { 'dir/a': '', 'dir/b': '' });
  const folder = new Folder(root, { filter: { exclude: [] } });
  const entries = new Map((await folder.scan([''])).rows);
  const remove = (path) => folder.commit([{ do: 'remove', path, old: entries.get(path) }]);
  expect(await remove('dir/a')).toEqual(['']);
  expect(disk.unflushed).not.toContain(join(root, 'dir'));

  disk.failure = Object.assign(new Error('input/output error'), { code: 'EIO' });
  await expect(remove('dir/b').finally(() => (disk.failure = undefined))).rejects.toThrow('input/output error');
});
