// Faults of the host's own disk, on small file systems that the tests make.
import { copyFile, mkdir, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { run } from '../../host-agent/system/run.ts';
import { MIB, PAGE_BYTES } from '../../shared/units.ts';
import { mountThinDisk } from '../support/faults/thin-disk.ts';
import { eventually } from '../support/stack.ts';
import { noise, pause, readAll, seal, sha256, useWorld } from './support.ts';

const world = useWorld();

async function mount(name, ...args) {
  const dir = join(world.dir, name);
  await mkdir(dir);
  await run('mount', [...args, dir]);
  onTestFinished(() => run('umount', ['--lazy', dir]));
  return dir;
}

test('a power cut keeps what was flushed, and puts nothing false in place of the rest', async () => {
  const image = join(world.dir, 'host.img');
  await run('mkfs.ext4', ['-q', '-E', 'lazy_itable_init=0,lazy_journal_init=0', image, '32M']);
  const host = await world.host({ dir: await mount('before', '-o', 'loop,commit=600', image) });
  const volume = await host.boot('v');
  const expected = Buffer.from(world.rootImage);
  const write = (offset, seed) => {
    noise(seed, 10_000).copy(expected, offset);
    return volume.disk.write(offset, noise(seed, 10_000));
  };
  await write(1000, 'committed');
  const { ref } = await pause(volume, 'power');
  await write(5000, 'sealed');
  const id = await seal(volume, [[0, noise('memory', PAGE_BYTES)]]);
  await write(9000, 'flushed');
  await volume.flush();
  await volume.disk.write(20 * PAGE_BYTES, noise('not flushed', PAGE_BYTES));

  // The device has only what was synced, so its copy is what a power cut would leave.
  await copyFile(image, `${image}.cut`);
  const next = await world.host({ dir: await mount('after', '-o', 'loop', `${image}.cut`) });
  expect(next.store.list()).toEqual([{ volume: 'v', committed: ref, sealedCaptureId: id, orphaned: true }]);
  const recovered = await next.store.volume('v');
  expect(sha256(await readAll(recovered.disk, expected.length))).toBe(sha256(expected));
  await recovered.upload(id, 'power/recovered');
  const { files } = await next.restore('w', 'power/recovered');
  expect(await readAll(files.restore.memory, PAGE_BYTES)).toEqual(noise('memory', PAGE_BYTES));
});

test('a full disk holds writes until there is room, and still gets a capture into the bucket', async () => {
  const dir = await mount('full', '-t', 'tmpfs', '-o', 'size=4m', 'tmpfs');
  const volume = await (await world.host({ dir, seedDirs: [world.seedDir] })).boot('v');
  const data = noise('data', MIB);
  await volume.disk.write(8 * MIB, data);
  const id = await seal(volume);
  await volume.flush();
  await expect(writeFile(join(dir, 'ballast'), Buffer.alloc(4 * MIB))).rejects.toMatchObject({ code: 'ENOSPC' });

  const held = volume.disk.write(9 * MIB, noise('more', MIB));
  await eventually(() => volume.stats().problem?.includes("room on the host's disk"));
  await volume.upload(id, 'full/one');
  await rm(join(dir, 'ballast'));
  await volume.commit('full/one');
  await held;
  expect(sha256(await readAll(volume.disk, 2 * MIB, 8 * MIB))).toBe(sha256(Buffer.concat([data, noise('more', MIB)])));
  expect(volume.stats().problem).toBeUndefined();
});

describe('a disk that accepts writes and then fails to store them', () => {
  const data = noise('unstored', 2 * MIB);

  async function thinDisk(name) {
    const disk = await mountThinDisk(join(world.dir, name), 32);
    onTestFinished(disk.unmount);
    return disk;
  }

  test("fails the guest's reads and the upload, and never gives zeros", async () => {
    const disk = await thinDisk('layer');
    const volume = await (await world.host({ dir: disk.dir, seedDirs: [world.seedDir] })).boot('v');
    await volume.disk.write(0, noise('first', PAGE_BYTES));
    await volume.flush();
    await disk.exhaust();
    await volume.disk.write(8 * MIB, data);
    await disk.writeBack();
    await disk.dropPages();

    const lost = "The host's disk lost data";
    await expect(readAll(volume.disk, data.length, 8 * MIB).then(sha256)).rejects.toThrow(lost);
    await expect(volume.disk.flush()).rejects.toThrow(lost);
    await expect(volume.upload(await seal(volume), 'layer/one')).rejects.toThrow(lost);
  });

  test.each(['before', 'after'])('has its cache fetched again, with pages dropped %s the next read', async (when) => {
    const source = await (await world.host()).boot('v');
    const { ref } = await pause(source, `cached-${when}`, [[0, data]]);
    const disk = await thinDisk(`cache-${when}`);
    const volume = await (await world.host({ dir: disk.dir, seedDirs: [world.seedDir] })).restore('v', ref);
    const read = async () => sha256(await readAll(volume.files.restore.memory, data.length));
    await volume.flush();
    await disk.exhaust();
    expect(await read()).toBe(sha256(data));
    await disk.writeBack();
    if (when === 'after') expect(await read()).toBe(sha256(data));
    await disk.dropPages();
    expect(await read()).toBe(sha256(data));
  });
});
