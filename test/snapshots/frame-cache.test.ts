import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { compressFrame } from '../../shared/snapshots/frames.ts';
import { GIB, PAGE_BYTES } from '../../shared/units.ts';
import { CacheIndex } from '../../storage-server/cache-index.ts';
import { FrameCache } from '../../storage-server/frame-cache.ts';
import { openFilesOf } from '../support/proc.ts';
import { noise, PATIENCE } from './support.ts';

const OPEN_FILES = 512;

const openFilesIn = (dir) => openFilesOf('self').filter((file) => file.startsWith(dir)).length;

test('serves more packs than it keeps open, and closes them all in the end', async () => {
  const dir = mkdtempSync(join(tmpdir(), 'torpor-frames-'));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const cache = new FrameCache(new CacheIndex(dir, GIB), []);
  const frames = [];
  for (let number = 0; number < OPEN_FILES + 20; number++) {
    const raw = noise(number, PAGE_BYTES);
    frames.push({ ...(await compressFrame(raw)), pack: `many/snapshot-${number}`, rawPage: 0 });
    await cache.put(frames[number], raw);
  }
  await expect.poll(() => openFilesIn(dir), PATIENCE).toBe(OPEN_FILES);

  for (const [number, frame] of frames.slice(0, 40).entries()) {
    const into = Buffer.alloc(PAGE_BYTES);
    expect(await cache.read({ frame, framePage: 0 }, 0, into)).toBe(true);
    expect(into.equals(noise(number, PAGE_BYTES))).toBe(true);
  }
  await cache.close();
  await expect.poll(() => openFilesIn(dir), PATIENCE).toBe(0);
});
