// Makes the snapshot that `shared/protocols/guest/node-snapshot.ts` describes, with the tools drive's own Node.
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { NODE_SNAPSHOT_FLAGS, NODE_SNAPSHOT_NAME } from '../../shared/protocols/guest/node-snapshot.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { run } from '../system/run.ts';
import { BUILD_ENVIRONMENT } from './system.ts';

/** It takes two seconds, but far longer on a host that is itself emulated. */
const BUILD_WAIT_MS = 10 * MINUTE_MS;

/** A server that listens loads `cluster` and `dns`, whether or not it uses them. */
const BUILDER = `
for (const name of ['buffer', 'cluster', 'dns', 'fs', 'fs/promises', 'module', 'net', 'path', 'util']) require(name);
require('v8').startupSnapshot.setDeserializeMainFunction(() => {
  new Function('require', require('fs').readFileSync(0, 'utf8'))(process.getBuiltinModule);
});
`;

/** With a code cache, Node would refuse the snapshot on a CPU that has other features than the builder's. */
const CONFIG = JSON.stringify({ builder: '/builder.js', withoutCodeCache: true });

/**
 * A snapshot holds its builder's process id, random seed and some addresses, which also depend on the file system that Node
 * is loaded from. Those are fixed, so that machines of one kind make the same bytes and can share base snapshots. A container
 * may forbid fixed addresses, which costs only that sharing.
 */
const BUILD = `
set -e
mkdir runtime
mount -t tmpfs tmpfs runtime
cd runtime
debugfs -R 'rdump /bin /lib /lib64 /usr .' "$1"
printf %s "$2" > builder.js
printf %s "$3" > config.json
fixed='setarch --addr-no-randomize'
$fixed true || fixed=
node="$(command -v chroot) . /bin/node ${NODE_SNAPSHOT_FLAGS.join(' ')} --snapshot-blob /snapshot"
unshare --pid --fork --kill-child $fixed env -i $node \\
  --no-warnings --predictable --random-seed=1 --build-snapshot-config /config.json
test "$(echo 'require("node:fs").writeSync(1, "ran")' | $node)" = ran
cp snapshot ../${NODE_SNAPSHOT_NAME}
`;

/** Everything but the drive that the snapshot depends on. */
export const NODE_SNAPSHOT_RECIPE = [BUILDER, CONFIG, BUILD];

export async function buildNodeSnapshot(runtimeDrive: string, scratch: string): Promise<Buffer> {
  const args = ['--mount', 'sh', '-c', BUILD, 'sh', runtimeDrive, BUILDER, CONFIG];
  await run('unshare', args, { cwd: scratch, env: BUILD_ENVIRONMENT, timeoutMs: BUILD_WAIT_MS });
  return readFile(join(scratch, NODE_SNAPSHOT_NAME));
}
