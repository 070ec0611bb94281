// A guest's disk and network, timed by the guest.
import assert from 'node:assert';
import { randomBytes } from 'node:crypto';
import { rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { poll } from '../../shared/async.ts';
import { MIB, MINUTE_MS } from '../../shared/units.ts';
import { FILE_MIB, FILES_DIR, loaded, SMALL_FILES_MIB } from '../rig/loads.ts';
import { OUTSIDE_URL } from '../rig/outside.ts';
import { type BareVm, PlainCopy } from '../rig/plain-copy.ts';
import { AWAY, HOME, type Rig } from '../rig/rig.ts';
import { Sandbox, script } from '../rig/sandbox.ts';
import { type Figures, interleave, type Sample } from '../samples.ts';

const STREAMS = {
  read: { mib: SMALL_FILES_MIB, text: `cat ${FILES_DIR}/* >/dev/null` },
  direct_read: { mib: 64, text: 'dd if=/dev/vda of=/dev/null bs=1M count=64 skip=128 iflag=direct status=none' },
  write: { mib: 32, text: 'dd if=/dev/zero of=/root/written bs=1M count=32 conv=fsync status=none' },
};
const RANDOM_OPERATIONS = 1000;
const TRANSFER_BYTES = 64 * MIB;

/** One request at a time, past the guest's cache. Its argument seeds the places, and it prints two rates. */
const RANDOM_IO = `
import mmap, os, random, sys, time
files = [os.open('${FILES_DIR}/' + name, os.O_RDWR | os.O_DIRECT) for name in sorted(os.listdir('${FILES_DIR}'))]
page = [mmap.mmap(-1, 4096)]
random.seed(sys.argv[1])
for call in os.preadv, os.pwritev:
    places = [(random.choice(files), random.randrange(0, ${FILE_MIB * MIB}, 4096)) for _ in range(${RANDOM_OPERATIONS})]
    start = time.perf_counter()
    for file, offset in places:
        assert call(file, page, offset) == 4096
    print(len(places) / (time.perf_counter() - start))`;

/** With the guest's own page cache dropped and the host's warm. */
function diskTrial(guest: Pick<BareVm, 'exec'>): () => Promise<Sample> {
  let seed = 0;
  return async () => {
    const steps = Object.values(STREAMS).map(({ text }) => `from=$EPOCHREALTIME; ${text}; echo $from $EPOCHREALTIME`);
    const lines = (await guest.exec(script(`echo 1 >/proc/sys/vm/drop_caches; ${steps.join('; ')}`))).split('\n');
    const rates = Object.entries(STREAMS).map(([name, { mib }], index) => {
      const [from, to] = String(lines[index]).split(' ').map(Number) as [number, number];
      return [`${name}_mb_per_s`, (mib * MIB) / 1e6 / (to - from)];
    });
    const printed = await guest.exec({ cmd: 'python3', args: ['-c', RANDOM_IO, `${seed++}`] });
    const [random_reads_per_s, random_writes_per_s] = printed.split('\n').map(Number);
    return { ...Object.fromEntries(rates), random_reads_per_s, random_writes_per_s };
  };
}

export async function disk(rig: Rig, runs: number): Promise<Figures> {
  const sandbox = await (await loaded(rig, '200mib')).copy();
  await rig.emptyAwayHost(sandbox.id);
  const plain = await PlainCopy.of(rig, sandbox, join(rig.diskDir, 'disk'));
  await sandbox.resume(AWAY);
  const bare = await plain.restore();
  const storage = rig.storage[AWAY];
  const volume = (await storage.list())[0]?.volume as string;
  const isFilled = async (): Promise<true | undefined> => (await storage.stats(volume)).missingBytes === 0 || undefined;
  assert(await poll(isFilled, { timeoutMs: 5 * MINUTE_MS, intervalMs: 200 }), 'The volume did not fill.');
  const trials = { disk: diskTrial(sandbox), disk_plain: diskTrial(bare) };
  for (const warmUp of Object.values(trials)) await warmUp();
  const figures = await interleave(runs, trials);
  await Promise.all([sandbox.destroy(), bare.destroy()]);
  await plain.remove();
  return figures;
}

/** One HTTP connection each way, through the host's gateway. */
export async function network(rig: Rig, runs: number): Promise<Figures> {
  const served = join(rig.diskDir, 'download');
  await writeFile(served, randomBytes(TRANSFER_BYTES));
  const sandbox = await Sandbox.create(rig.api, { host_id: HOME });
  await sandbox.exec(script(`truncate -s ${TRANSFER_BYTES} /root/upload`));
  const rate = async (way: 'download' | 'upload', args: string[]): Promise<number> => {
    const report = ['-fsS', '-o', '/dev/null', '-w', `%{size_${way}} %{time_total}`];
    const printed = await sandbox.exec({ cmd: 'curl', args: [...report, ...args, `${OUTSIDE_URL}/${way}`] });
    const [bytes, seconds] = printed.split(' ').map(Number) as [number, number];
    assert.equal(bytes, TRANSFER_BYTES);
    return bytes / 1e6 / seconds;
  };
  const trial = async (): Promise<Sample> => ({
    download_mb_per_s: await rate('download', []),
    upload_mb_per_s: await rate('upload', ['-T', '/root/upload']),
  });
  await trial();
  const figures = await interleave(runs, { network: trial });
  await Promise.all([sandbox.destroy(), rm(served)]);
  return figures;
}
