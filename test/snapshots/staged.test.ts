// Snapshots that volumes start from before they are in the bucket.
import { existsSync, readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test, vi } from 'vitest';
import { newId } from '../../shared/ids.ts';
import { MIB } from '../../shared/units.ts';
import { noise, PATIENCE, readAll, seal, sha256, useWorld } from './support.ts';

const world = useWorld();
/** More than one pack. */
const DATA = noise('staged', 9 * MIB);

async function staged() {
  const host = await world.host();
  const source = await host.boot('source');
  await source.disk.write(MIB, DATA);
  const ref = `${newId('sb')}/${newId()}`;
  expect(await source.upload(await seal(source), ref, { stage: true })).toMatchObject({ staged: true });
  const folder = join(host.dir, 'cache', 'staged');
  const files = () =>
    (existsSync(folder) ? readdirSync(folder, { recursive: true }) : []).filter((name) => name.includes('/'));
  const puts = () => host.bucket.requests.flatMap(({ method, key }) => (method === 'put' ? key.split('/')[2] : []));
  return { host, ref, folder, files, puts };
}

const expectWhole = async (volume) => expect(sha256(await readAll(volume.disk, DATA.length, MIB))).toBe(sha256(DATA));

test('a fork reads a staged snapshot, which reaches the bucket after its source has gone and a put has failed', async () => {
  const { host, ref, files, puts } = await staged();
  const fork = await host.restore('fork', ref);
  await host.store.detach('source');
  await expectWhole(fork);
  expect([puts(), files().length]).toEqual([[], 2]);

  host.bucket.intercept = ({ key }, send) => (key.endsWith('-1') ? Promise.reject(new Error('away')) : send());
  await expect(host.store.publish(ref)).rejects.toMatchObject({ code: 'unavailable' });
  host.bucket.intercept = (_request, send) => send();
  await Promise.all([host.store.publish(ref), host.store.publish(ref)]);
  expect([puts(), files()]).toEqual([['packs', 'packs', 'packs', 'manifests'], []]);

  const other = await world.host();
  await other.store.publish(ref);
  await expectWhole(await other.restore('elsewhere', ref));
});

test('one that no volume holds any more is dropped, and nothing starts from it', async () => {
  const { host, ref, files } = await staged();
  await host.store.detach('source');
  await expect(host.restore('fork', ref)).rejects.toMatchObject({ code: 'snapshot_damaged' });
  await expect(host.store.publish(ref)).rejects.toMatchObject({ code: 'not_found' });
  await vi.waitFor(() => expect([files(), host.store.cachedIn(ref.split('/')[0])]).toEqual([[], []]), PATIENCE);
});

test('one whose pack the disk has spoilt never gets a manifest', async () => {
  const { host, ref, folder, files, puts } = await staged();
  writeFileSync(join(folder, files()[0]), 'spoilt');
  await expect(host.store.publish(ref)).rejects.toMatchObject({ code: 'not_found' });
  expect(puts()).not.toContain('manifests');
});

test('the next server does not take a staged snapshot for a stored one', async () => {
  const { host, ref, files } = await staged();
  const next = await world.host({ dir: host.dir });
  expect(files()).toEqual([]);
  await expect(next.restore('fork', ref)).rejects.toMatchObject({ code: 'snapshot_damaged' });
  await expect(next.store.publish(ref)).rejects.toMatchObject({ code: 'not_found' });
});
