import * as fs from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Folder } from '../../sync/folder/folder.ts';
import { writeFrame } from '../../sync/frames.ts';
import { eventually } from '../support/stack.ts';
import { lay, look, scratch, startPair } from './support.ts';

vi.mock('node:fs', async (original) => {
  const real = await original();
  const watch = (path, ...rest) => {
    if (path.endsWith('/past the limit')) throw Object.assign(new Error('no more watches'), { code: 'ENOSPC' });
    return real.watch(path, ...rest);
  };
  return { ...real, watch };
});

const read = (root, path) => fs.existsSync(join(root, path)) && fs.readFileSync(join(root, path), 'utf8');
const told = (pair, type) => pair.events.filter((event) => event.type === type);

async function watching(tree, options) {
  const pair = startPair();
  lay(pair.local, tree);
  const running = pair.watch(options);
  await eventually(() => told(pair, 'synced').length > 0);
  return { pair, running };
}

test.each([
  ['local', 'remote'],
  ['remote', 'local'],
])('%s edits are followed into new and moved folders, and past a flood of events', async (from, to) => {
  const { pair } = await watching({ 'dir/sub/a': '1', '.gitignore': 'later\n' });
  fs.renameSync(join(pair[from], 'dir'), join(pair[from], 'moved'));
  await eventually(() => read(pair[to], 'moved/sub/a') && !fs.existsSync(join(pair[to], 'dir')));
  lay(pair[from], { 'moved/sub/a': '2', 'moved/later': 'ignored at first' });
  await eventually(() => read(pair[to], 'moved/sub/a') === '2');
  for (const side of new Set([from, 'local'])) lay(pair[side], { '.gitignore': '' });
  await eventually(() => read(pair[to], 'moved/later'));

  // Nobody reads the kernel's queue meanwhile, so it overflows and the last event is dropped.
  const queued = Number(fs.readFileSync('/proc/sys/fs/inotify/max_queued_events', 'utf8'));
  pair.peer().child.kill('SIGSTOP');
  for (let count = 0; count <= queued; count++)
    fs.chmodSync(join(pair[from], count % 2 ? 'moved/later' : 'moved/sub/a'), 0o644);
  lay(pair[from], { unseen: 'found' });
  pair.peer().child.kill('SIGCONT');
  await eventually(() => read(pair[to], 'unseen'));
});

test('a root that is removed file by file stops the sync before any deletion is passed on', async () => {
  const tree = { a: '1', b: '2', c: '3' };
  const { pair, running } = await watching(tree);
  // Each scan finds one more file gone.
  const left = Object.keys(tree);
  const removeNext = () => fs.rmSync(join(pair.remote, left.pop() ?? ''), { recursive: true, force: true });
  pair.onRequest = ({ call }) => call === 'scan' && removeNext();
  lay(pair.remote, { c: 'edited and then removed' });
  await expect(running.done).rejects.toMatchObject({ code: 'root_vanished' });
  expect(look(pair.local)).toEqual(tree);
});

test('a sleeping sandbox is woken by a local edit, and not by an ignored one', async () => {
  const { pair } = await watching({ '.gitignore': '*.log\n' });
  pair.asleep = true;
  pair.cut();
  await eventually(() => told(pair, 'waiting').some(({ reason }) => reason.includes('not running')));
  lay(pair.local, { 'debug.log': 'noise' });
  const looks = pair.looks;
  await eventually(() => pair.looks > looks);
  lay(pair.remote, { meanwhile: 'made with no connection' });
  expect(pair.asleep).toBe(true);

  lay(pair.local, { edit: 'wakes it' });
  await eventually(() => read(pair.remote, 'edit') && read(pair.local, 'meanwhile'));
});

test('a connection that is reset during the first local scan is made again', async () => {
  const pair = startPair();
  lay(pair.local, { a: 'sent' });
  const { scan } = Folder.prototype;
  const slowScan = vi.spyOn(Folder.prototype, 'scan').mockImplementationOnce(async function (paths) {
    await eventually(() => pair.cut);
    // Without a listener this would be an uncaught error, which ends the user's program.
    const stream = pair.cut(new Error('read ECONNRESET'));
    await eventually(() => stream.closed);
    return scan.call(this, paths);
  });
  onTestFinished(() => slowScan.mockRestore());
  await pair.once();
  expect(told(pair, 'waiting')).toHaveLength(1);
  expect(look(pair.remote)).toEqual({ a: 'sent' });
});

test('a problem is told once, and a second sync of the same folders is refused', async () => {
  const { pair, running } = await watching({ a: '' });
  await expect(pair.once()).rejects.toMatchObject({ code: 'already_syncing' });
  const bad = Buffer.from(`${pair.remote}/\xff`, 'latin1');
  fs.writeFileSync(bad, '');
  await eventually(() => told(pair, 'problem').length > 0);
  lay(pair.local, { a: 'edited' });
  await eventually(() => read(pair.remote, 'a'));
  expect((await running.stop()).problems).toHaveLength(1);
  expect(told(pair, 'problem')).toHaveLength(1);
});

test('the peer hangs up on a client without its token', async () => {
  const { pair } = await watching({ a: '' });
  for (const request of [
    { call: 'hello', token: 'guess' },
    { call: 'scan', paths: [''] },
  ]) {
    const socket = connect(pair.peer().port, '127.0.0.1').on('error', () => {});
    writeFrame(socket.resume(), request);
    await eventually(() => socket.closed);
    expect(socket.bytesRead).toBe(0);
  }
  expect(told(pair, 'waiting')).toEqual([]);
});

test('a folder that cannot be watched is polled', async () => {
  vi.useFakeTimers({ toFake: ['setTimeout'] });
  onTestFinished(() => void vi.useRealTimers());
  const [root, onChange] = [scratch(), vi.fn()];
  lay(root, { 'past the limit': null, watched: null });
  const folder = new Folder(root, { filter: { exclude: [] }, onChange });
  await folder.scan(['']);
  for (const round of [1, 2]) {
    vi.advanceTimersByTime(5000);
    expect(onChange).toHaveBeenCalledTimes(round);
    expect((await folder.scan([])).tops).toEqual(['past the limit']);
  }
  await folder.close();
});
