import { execFile } from 'node:child_process';
import { beforeEach, expect, test } from 'vitest';
import { createAccount, OPERATOR_ACCOUNT_ID } from '../../functions/control/store/accounts.ts';
import { newTemplateId, templateKey, withTemplateKeys } from '../../functions/control/store/templates.ts';
import { verify } from '../../functions/workers/collection/verify.ts';
import { programPath } from '../../shared/programs.ts';
import { manifestKey, packKey } from '../../shared/snapshots/keys.ts';
import { pin, pinsOf } from '../../shared/snapshots/pins.ts';
import { acquireLease, setHostBases } from '../../shared/store/hosts.ts';
import { checkpoint, destroy, fork, Guest, pausedSandbox } from './holders.ts';
import { rewritten, upload } from './pages.ts';
import { useStore } from './support.ts';

const world = useStore();
beforeEach(() => createAccount(world.table, 'operator', OPERATOR_ACCOUNT_ID));

function torpor(...args) {
  const env = {
    ...process.env,
    AWS_REGION: 'us-east-1',
    TORPOR_DATA_DIR: '',
    TORPOR_TABLE: world.name,
    TORPOR_BUCKET: world.name,
    TORPOR_DYNAMODB_ENDPOINT: world.dynamodb.address.endpoint,
    TORPOR_S3_ENDPOINT: world.s3.address.endpoint,
  };
  return new Promise((resolve) => {
    execFile(process.execPath, [programPath('torpor'), ...args], { env }, (error, stdout, stderr) =>
      resolve({ code: error?.code ?? 0, stdout, stderr }),
    );
  });
}

async function flipByte(key, at) {
  const bytes = await world.bucket.get(key);
  bytes[at] ^= 1;
  await world.bucket.put(key, bytes);
}

async function affected() {
  return (await verify(world)).damage.map(({ object, affects }) => [object, affects.map(({ id }) => id).sort()]);
}

test('verify names those who cite a damaged frame, and nobody else', async () => {
  const parent = await pausedSandbox(world);
  const named = await checkpoint(world, parent.id, { name: 'before\n\u001b[2Jafter' });
  const step = await checkpoint(world, parent.id, { purpose: 'template' });
  const id = newTemplateId();
  const template = { ...templateKey(id), id, name: 'tools', account_id: OPERATOR_ACCOUNT_ID, checkpoint_id: step.id };
  await world.table.put(withTemplateKeys(template));
  // It still cites the pack, but no longer its first frame.
  const spared = await (await Guest.resume(world, await fork(world, parent.id))).load(world);
  await spared.write((page) => page < 16).pause(world);
  expect(await torpor('verify')).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/2 snapshots and 4 frames.*sound/),
  });

  const pack = parent.committed.manifest.packs[0];
  await flipByte(packKey(pack), 100);
  const { code, stdout } = await torpor('verify');
  expect(code).toBe(2);
  expect(stdout.trimEnd().split('\n')).toEqual([
    `The frame at byte 0 of pack ${pack} fails its checksum.`,
    `  affects sandbox ${parent.id} "name-${parent.id}"`,
    `  affects checkpoint ${named.id} "before\\n\\u001b[2Jafter"`,
    `  affects template ${id} "tools"`,
    expect.stringContaining('found damage in 1 object'),
  ]);
});

test('verify finds a lineage that has vanished, a pack cut short and a lost pin', async () => {
  const [vanished, cut, unpinned] = [
    await pausedSandbox(world),
    await pausedSandbox(world),
    await pausedSandbox(world),
  ];
  await world.bucket.delete(await world.keys(vanished.lineage));
  const pack = packKey(cut.committed.manifest.packs[0]);
  await world.bucket.put(pack, (await world.bucket.get(pack)).subarray(0, -1));
  await world.table.delete((await pinsOf(world.table, unpinned.lineage))[0]);
  expect((await affected()).sort()).toEqual([
    [manifestKey(vanished.committed.ref), [vanished.id]],
    [pack, [cut.id]],
    [manifestKey(unpinned.committed.ref), [unpinned.id]],
  ]);
});

test('verify follows a snapshot to its kernel, and knows what hosts need', async () => {
  const { ref } = await upload(world.bucket, 'asset-kernel/a', rewritten([0]));
  const guest = Object.assign(await Guest.create(world), { assets: { kernel: ref, initrd: ref, tools: ref } });
  await guest.write().pause(world);
  await acquireLease(world.table, { id: 'host-1', total_mib: 1 }, 'lease');
  await setHostBases(world.table, 'host-1', [ref]);
  await pin(world.table, ref, 'host:host-1');
  await world.bucket.delete([packKey(`${ref}-0`)]);
  expect(await affected()).toEqual([[packKey(`${ref}-0`), ['host-1', guest.id]]]);
});

test('verify does not take a snapshot that is collected under its hands for damage', async () => {
  const { id } = await pausedSandbox(world);
  const store = world.racing('bucket.get', () => destroy(world, id).then(() => world.collect()));
  expect((await verify(store)).damage).toEqual([]);
  expect(store.raced).toBe(true);
});

test('collect says what it would do, does it, and exits with 2 when it refuses', async () => {
  const { committed } = await pausedSandbox(world, () => true);
  expect((await torpor('collect', '--dry-run', '--grace', '0')).stdout).toMatch(
    /Would delete 2 objects \(16\d\.\d KiB\)/,
  );
  expect((await torpor('collect')).stdout).toMatch(/Deleted 0 objects.*grace period: 2 objects/s);
  const done = await torpor('collect', '--grace', '0s', '--json');
  expect(JSON.parse(done.stdout)).toMatchObject({ dry_run: false, complete: true, deleted: { objects: 2 } });

  await world.bucket.delete([manifestKey(committed.ref)]);
  expect(await torpor('collect')).toMatchObject({
    code: 2,
    stdout: expect.stringMatching(/refused: .* lacks its manifest/),
  });
});

test('a bad duration or data folder gets one sentence and exit code 1', async () => {
  expect(await torpor('collect', '--grace', '15')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('such as 90s'),
  });
  const noStack = await torpor('verify', '--data-dir', import.meta.dirname);
  expect(noStack).toMatchObject({ code: 1, stderr: expect.stringContaining('is not the data folder') });
});
