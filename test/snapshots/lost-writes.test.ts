// What a storage server does with a volume whose writes the host's disk lost under the server before it.
import { randomUUID } from 'node:crypto';
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { openStorage } from '../../host-agent/storage/client.ts';
import { run } from '../../host-agent/system/run.ts';
import { isDead } from '../../shared/protocols/storage/rpc.ts';
import { MIB, PAGE_BYTES } from '../../shared/units.ts';
import { mountThinDisk } from '../support/faults/thin-disk.ts';
import { noise, PATIENCE, saveAs, useWorld } from './support.ts';

const world = useWorld();
const DISK_BYTES = 64 * MIB;
const LOSS = { message: expect.stringContaining("The host's disk lost data"), details: { disk_loss: true } };
const cold = () => ({ memoryBytes: MIB, assets: world.assets });

/** A server on a thin disk, with a volume that has one whole capture and has lost what was written after it. */
async function loseWrites(beforeNoticed = async (_volumeDir) => {}) {
  const disk = await mountThinDisk(join(world.dir, randomUUID()), 32);
  onTestFinished(disk.unmount);
  const runDir = mkdtempSync(join(tmpdir(), 'torpor-run-'));
  onTestFinished(() => rmSync(runDir, { recursive: true }));
  const volumeDir = join(disk.dir, 'volumes', 'v');
  const start = async () => {
    const bucket = { address: world.s3.address, name: world.bucket.name };
    const storage = await openStorage({ dir: disk.dir, runDir, bucket, seedDirs: [world.seedDir] });
    onTestFinished(() => storage.shutdown());
    return storage;
  };
  const storage = await start();
  const { diskPath } = await storage.attach({ volume: 'v', from: world.root, diskBytes: DISK_BYTES, cold: cold() });
  const file = await open(diskPath, 'r+');
  await file.write(noise('kept', PAGE_BYTES), 0, PAGE_BYTES, 0);
  const capture = await storage.beginCapture('v');
  await storage.sealCapture('v', capture.id, await saveAs(capture, []));
  const record = () => JSON.parse(readFileSync(join(volumeDir, 'volume.json'), 'utf8'));
  await vi.waitFor(() => expect(record().captures).toHaveLength(1), PATIENCE);

  await disk.exhaust();
  await file.write(noise('lost', 2 * MIB), 0, 2 * MIB, 8 * MIB);
  await disk.writeBack();
  await disk.dropPages();
  await beforeNoticed(volumeDir);
  await expect(file.datasync()).rejects.toMatchObject({ code: 'EIO' });
  await file.close();
  const emptyRunDir = () => {
    rmSync(runDir, { recursive: true });
    mkdirSync(runDir, { mode: 0o700 });
  };
  return { storage, start, emptyRunDir, volumeDir, captureId: capture.id };
}

async function expectRefusal(storage) {
  await expect(storage.makeCold('v', cold())).rejects.toMatchObject(LOSS);
  await expect(storage.beginCapture('v')).rejects.toMatchObject(LOSS);
  expect((await storage.stats('v')).problem).toEqual(LOSS.message);
}

async function firstPageOf(storage, volume, from) {
  const file = await open((await storage.attach({ volume, from, diskBytes: DISK_BYTES })).diskPath);
  return (await file.read(Buffer.alloc(PAGE_BYTES)).finally(() => file.close())).buffer;
}

test('after a restart of the machine, a disk with lost writes is neither booted nor saved', async () => {
  const { storage, start, emptyRunDir, captureId } = await loseWrites();
  await storage.shutdown();
  emptyRunDir();
  const next = await start();
  await expectRefusal(next);

  // What was whole before the loss still counts, and the name is clean for the next volume.
  await next.upload('v', captureId, 'lost/before');
  await next.commit('v', 'lost/before');
  await expectRefusal(next);
  await next.detach('v');
  expect(await firstPageOf(next, 'v', 'lost/before')).toEqual(noise('kept', PAGE_BYTES));
  await next.makeCold('v', cold());
});

test('a disk that cannot take the mark is refused after kill -9, and is marked once it can', async () => {
  const { storage, start, emptyRunDir, volumeDir } = await loseWrites((dir) => run('chattr', ['+i', dir]));
  const killed = storage.pid;
  process.kill(killed, 'SIGKILL');
  await vi.waitFor(() => expect(isDead(killed)).toBe(true), PATIENCE);
  await vi.waitFor(() => storage.list(), PATIENCE);
  await expectRefusal(storage);
  expect(readdirSync(volumeDir).filter((name) => name.includes('lost'))).toEqual([]);

  await run('chattr', ['-i', volumeDir]);
  await storage.shutdown();
  emptyRunDir();
  await expectRefusal(await start());
});
