// A guest stages small files through the C library. That has to leave what Node's own calls leave, and answer as they do.
import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { join } from 'node:path';
import koffi from 'koffi';
import { expect, test } from 'vitest';
import { flushFileSystem } from '../../sync/folder/flush.ts';
import { Folder } from '../../sync/folder/folder.ts';
import { stampOf } from '../../sync/folder/root.ts';
import { libcWriter } from '../../sync/peer/libc-writer.ts';
import { look, scratch } from './support.ts';

const STAGED = '.torpor-sync-0';

/** `files` are lists of a name, a text, permissions and a time. `quick` has the names that the C library wrote. */
async function stage(files, { root = scratch(), isQuick = true, owner, at = STAGED } = {}) {
  const quick = [];
  const writer = libcWriter(koffi);
  const quickWriter = (...settings) => {
    const write = writer(...settings);
    return (path, ...rest) => {
      const stamp = write(path, ...rest);
      if (stamp) quick.push(path.split('/').at(-1));
      return stamp;
    };
  };
  const disk = { flushAll: flushFileSystem, quickWriter: isQuick ? quickWriter : undefined };
  const folder = new Folder(root, { filter: { exclude: [] }, owner }, disk);
  const piece = {
    kind: 'files',
    at,
    names: files.map(([name]) => name),
    lengths: files.map(([, text]) => Buffer.byteLength(text)),
    modes: files.map(([, , mode = 0o644]) => mode),
    modifiedMs: files.map(([, , , modifiedMs = null]) => modifiedMs),
  };
  // As in a frame, the body does not begin where its memory does.
  const body = Buffer.from(`header${files.map(([, text]) => text).join('')}`).subarray('header'.length);
  const [, ...outcomes] = await folder.stage([{ kind: 'folder', at: STAGED, mode: 0o755 }, piece], body);
  return { folder, root, outcomes, quick, stat: (name) => fs.lstatSync(join(root, STAGED, name)) };
}

test('it writes the same contents, owners, permissions and times as Node, and gives the stamps that a scan finds', async () => {
  const files = [
    ['plain', 'text', 0o644, 1_700_000_000_123.4568],
    ['empty', '', 0o400, 0],
    ['dé 😀', 'né', 0o777, 1_600_000_000_999.9995],
    ['late', 'x'.repeat(70_000), 0o664, 2 ** 31 * 1000 + 1],
  ];
  const owner = { uid: 1234, gid: 1235 };
  const [ours, nodes] = [await stage(files, { owner }), await stage(files, { owner, isQuick: false })];
  const attributes = ({ stat }) =>
    files.map(([name]) => stat(name)).map(({ mode, uid, gid, mtimeMs }) => ({ mode, uid, gid, mtimeMs }));
  expect(ours.quick).toEqual(files.map(([name]) => name));
  expect(ours.outcomes).toEqual(files.map(([name]) => stampOf(ours.stat(name))));
  expect(attributes(ours)).toEqual(attributes(nodes));
  expect(look(ours.root)).toEqual(look(nodes.root));
});

test('a call may have no bytes, and a commit can give its file a new time', async () => {
  const { folder, root, quick } = await stage([['a', '']]);
  expect(quick).toEqual(['a']);
  const [stamp] = await folder.commit([
    { do: 'date', path: 'new/a', at: `${STAGED}/a`, time: { modifiedMs: 5000 } },
    { do: 'put', path: 'new', at: STAGED },
  ]);
  const stats = fs.statSync(join(root, 'new/a'));
  expect([stamp, stats.mtimeMs]).toEqual([stampOf(stats), 5000]);
});

test('a name that is taken and a full disk are reported, and leave no part of a file', async () => {
  const root = scratch();
  execFileSync('mount', ['-o', 'remount,size=16k', root]);
  const files = [
    ['a', 'first'],
    ['a', 'second'],
    ['large', 'x'.repeat(20_000)],
    ['b', 'after'],
  ];
  const { outcomes, stat } = await stage(files, { root });
  expect(outcomes).toEqual([
    stampOf(stat('a')),
    { reason: expect.stringContaining('its name differs from another') },
    { reason: 'no space left on device' },
    stampOf(stat('b')),
  ]);
  expect(look(join(root, STAGED))).toEqual({ a: 'first', b: 'after' });
});

test('nothing is written into a folder that was not staged, such as a link', async () => {
  const [root, outside] = [scratch(), scratch()];
  fs.symlinkSync(outside, join(root, '.torpor-sync-1'));
  const { outcomes } = await stage([['a', 'a']], { root, at: '.torpor-sync-1' });
  expect(outcomes).toEqual([{ reason: 'its folder could not be made' }]);
  expect(look(outside)).toEqual({});
});
