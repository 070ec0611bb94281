import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { gunzipSync } from 'node:zlib';
import fc from 'fast-check';
import { pack } from 'tar-stream';
import { afterAll, expect, test } from 'vitest';
import { readTree } from '../../functions/control/templates/context/tree.ts';
import { packContext } from '../../sdk/node/context.ts';
import { packFolder } from '../../sdk/node/pack.ts';
import { TransferCounter } from '../../sdk/node/transfer-counter.ts';
import { unpack } from '../../sdk/node/unpack.ts';
import { Effort } from '../../shared/templates/glob.ts';

const scratch = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), 'torpor-folders-')));
afterAll(() => fs.rmSync(scratch, { recursive: true }));

function folderWith(files = {}) {
  const folder = fs.mkdtempSync(join(scratch, 'f'));
  for (const [path, text] of Object.entries(files)) {
    fs.mkdirSync(dirname(join(folder, path)), { recursive: true });
    fs.writeFileSync(join(folder, path), text);
  }
  return folder;
}

const found = (folder, ...tests) =>
  execFileSync('find', [folder, ...tests, '-printf', '%P\\n'], { encoding: 'utf8' })
    .split('\n')
    .filter(Boolean)
    .sort();

function archiveOf(headers) {
  const archive = pack();
  for (const header of headers) archive.entry({ ...header }, header.type ? undefined : 'guest');
  archive.finalize();
  return buffer(archive);
}

async function unpacked(bytes, folder) {
  const tally = new TransferCounter();
  await unpack([bytes], folder, tally);
  return tally.result;
}

const link = (name, linkname) => ({ name, type: 'symlink', linkname });

/** A target two folders deep, so that whatever climbs out of it is still in the test's own folder. */
function surroundings() {
  const top = folderWith({ 'up/outside/precious': 'mine' });
  const [target, outside] = [join(top, 'up/target'), join(top, 'up/outside')];
  fs.mkdirSync(target);
  fs.symlinkSync(outside, join(target, 'old-link'));
  fs.symlinkSync(join(outside, 'precious'), join(target, 'old-file-link'));
  const expectUntouched = () => {
    expect(found(top, '!', '-path', `${target}/*`)).toEqual(['up', 'up/outside', 'up/outside/precious', 'up/target']);
    expect(fs.readFileSync(join(outside, 'precious'), 'utf8')).toBe('mine');
    for (const path of found(target, '-type', 'l', '!', '-name', 'old-*')) {
      if (!fs.existsSync(join(target, path))) continue;
      const end = fs.realpathSync.native(join(target, path));
      expect(`${end}/`.startsWith(`${target}/`), `${path} leads to ${end}`).toBe(true);
    }
  };
  return { target, outside, expectUntouched };
}

test('nothing in an archive reaches outside the target, and what is left out is named', async () => {
  const { target, outside, expectUntouched } = surroundings();
  const refused = [
    { name: '../outside/precious' },
    { name: `${outside}/precious` },
    { name: 'a/../../outside/new' },
    { name: 'old-link/precious' },
    { name: 'old-link/sub', type: 'directory' },
    link('absolute', outside),
    link('climbs', '../outside'),
    link('chain', 'a/b/top/..'),
    { name: 'a/b/top/through' },
    link('a', 'b'),
    { name: 'hard', type: 'link', linkname: '../outside/precious' },
    { name: 'device', type: 'character-device' },
  ];
  const taken = [link('a/b/top', '../..'), { name: 'old-file-link' }, { name: 'setuid', mode: 0o6755 }];
  const result = await unpacked(await archiveOf([...taken, ...refused]), target);
  expect(result.skipped.map(({ path }) => path)).toEqual(refused.map(({ name }) => name));
  expect(result).toMatchObject({ files: 2, bytes: 10, skipped_count: refused.length });
  expect(fs.lstatSync(join(target, 'old-file-link')).isFile()).toBe(true);
  expect(fs.statSync(join(target, 'setuid')).mode & 0o7100).toBe(0o100);
  expectUntouched();
});

test('nor does any mix of links, folders and files', async () => {
  const names = fc.constantFrom('a', 'b', 'a', 'b', '..', '.');
  const path = fc.array(names, { minLength: 1, maxLength: 2 }).map((parts) => parts.join('/'));
  const header = fc.oneof(
    fc.record({ name: path }),
    fc.record({ name: path, type: fc.constant('directory') }),
    fc.record({ name: path, type: fc.constant('symlink'), linkname: path }),
  );
  const property = fc.asyncProperty(fc.array(header, { minLength: 4, maxLength: 8 }), async (headers) => {
    const { target, expectUntouched } = surroundings();
    await unpacked(await archiveOf(headers), target);
    expectUntouched();
  });
  await fc.assert(property, { seed: 11, numRuns: 60 });
});

test('an archive that breaks off fails, and leaves the old file and no draft', async () => {
  const target = folderWith({ file: 'old' });
  await expect(unpacked((await archiveOf([{ name: 'file' }])).subarray(0, 514), target)).rejects.toThrow();
  expect(found(target)).toEqual(['file']);
  expect(fs.readFileSync(join(target, 'file'), 'utf8')).toBe('old');
});

test('a folder comes through packing whole, less what cannot be carried', async () => {
  const long = `${'d'.repeat(120)}/${'é'.repeat(100)}`;
  const source = folderWith({ [long]: 'x'.repeat(300_000), empty: '', '-rf': 'a', 'new\tline': 'b' });
  fs.mkdirSync(join(source, 'hollow'));
  fs.symlinkSync('empty', join(source, 'link'));
  const expected = found(source);
  execFileSync('mkfifo', [join(source, 'fifo')]);
  fs.writeFileSync(Buffer.from(`${source}/\xff`, 'latin1'), '');

  const tally = new TransferCounter();
  const target = folderWith();
  await unpacked(gunzipSync(await buffer(packFolder(source, tally))), target);
  expect(found(target)).toEqual(expected);
  expect(fs.statSync(join(target, long)).size).toBe(300_000);
  expect(tally.result).toMatchObject({ files: 4, bytes: 300_002, skipped_count: 2 });
  await expect(buffer(packFolder(join(source, 'nowhere'), tally))).rejects.toThrow('ENOENT');
});

test('a context reads .dockerignore as Docker does where Git differs, and names a rule that is broken', async () => {
  // To Docker, "!" in brackets is a character and no negation.
  const source = folderWith({ 'a.log': '', 'b.log': '', '.dockerignore': '[!a].log\n' });
  const sent = execFileSync('tar', ['-tz'], { input: await buffer(packContext(source)), encoding: 'utf8' });
  expect(sent).toBe('.dockerignore\nb.log\n');
  fs.writeFileSync(join(source, '.dockerignore'), '[a.log\n');
  await expect(buffer(packContext(source))).rejects.toMatchObject({
    code: 'invalid_request',
    message: `${source}/.dockerignore: the pattern [a.log has a "[" that is not closed.`,
  });
});

test("a context leaves out just what the server's reading of .dockerignore would", async () => {
  const paths = ['a.log', 'A.LOG', 'keep.log', 'src/a.ts', 'src/b.log', 'src/lib/c.md', 'lib/d.md', 'x/node_modules/e'];
  const patterns = [
    '*',
    '*.log',
    '**/*.log',
    '**.md',
    'src',
    '/src/',
    './lib',
    'src/**',
    '*/lib',
    '[^a]*.log',
    '?.log',
  ];
  const rule = fc.tuple(
    fc.constantFrom('', '', '!'),
    fc.constantFrom(...patterns, '**/node_modules', 'src/*/c.md', '.'),
  );
  const source = folderWith(Object.fromEntries(paths.map((path) => [path, ''])));
  const filesIn = ({ children }, above = '') =>
    [...children].flatMap(([name, node]) => (node.children ? filesIn(node, `${above}${name}/`) : `${above}${name}`));
  const wanted = (files) => files.filter((path) => paths.includes(path)).sort();

  const property = fc.asyncProperty(fc.array(rule, { maxLength: 4 }), async (rules) => {
    fs.writeFileSync(
      join(source, '.dockerignore'),
      `\uFEFF# note\r\n${rules.map((parts) => parts.join('')).join('\r\n')}`,
    );
    const whole = await buffer(packFolder(source, new TransferCounter()));
    const sent = execFileSync('tar', ['-tz'], { input: await buffer(packContext(source)), encoding: 'utf8' });
    expect(wanted(sent.split('\n'))).toEqual(wanted(filesIn(await readTree(() => [whole], new Effort()))));
  });
  await fc.assert(property, { seed: 11, numRuns: 60 });
});
