// A snapshot keeps the guest agent that it was taken with. The host emulates the features that such an agent lacks.
import { isExecId } from '../../../shared/process-ids.ts';
import { LOGIN_PATH_FILE, LOGIN_PATH_SCRIPT } from '../../../shared/protocols/guest/login-path.ts';
import type { OutputBatch, SpawnRequest } from '../../../shared/protocols/guest/messages.ts';
import type { Feature } from '../../../shared/protocols/guest/protocol.ts';
import type { Guest } from '../guest.ts';
import { ExitDetector } from './exit-detector.ts';
import { fileFallbacks } from './files.ts';
import { runScript, unlessRefused } from './script.ts';

const WRITE_UNLESS_THERE = '[ -s "$1" ] || printf %s "$2" >"$1"';
/** The kernel's log names each process that it kills for memory. */
const FIND_MEMORY_KILL = 'dmesg | grep -q "ut of memory: Killed process $1 " && echo killed || true';
const UTF8_LOGIN_SHELL = { cmd: '/bin/sh', args: ['-c', 'stty iutf8; exec "$SHELL" -l'] };

/** Replaces the calls of `client` that need a feature with ones that work without it. `flush` syncs the guest or throws. */
export function addFallbacks(
  client: Guest,
  lacks: (feature: Feature) => boolean,
  flush: () => Promise<unknown>,
): Guest {
  const plain = { ...client };
  const exitDetector = new ExitDetector(plain);
  let hasLoginScript = false;

  const prepare = async (request: SpawnRequest): Promise<SpawnRequest> => {
    if (request.env?.PATH && !hasLoginScript) {
      // The command runs whatever has become of /etc.
      await runScript(plain, WRITE_UNLESS_THERE, [LOGIN_PATH_FILE, LOGIN_PATH_SCRIPT]).catch(unlessRefused);
      hasLoginScript = true;
    }
    return request.pty && !request.cmd && !request.args ? { ...request, ...UTF8_LOGIN_SHELL } : request;
  };

  const withCause = async (id: string, batch: OutputBatch): Promise<OutputBatch> => {
    const { exit } = batch;
    if (!lacks('out-of-memory') || exit?.signal !== 'SIGKILL' || exit.timedOut) return batch;
    const found = await plain
      .getProcess(id)
      .then(({ pid }) => runScript(plain, FIND_MEMORY_KILL, [`${pid}`]))
      // The exit is still worth having without its cause.
      .catch(unlessRefused);
    return found === 'killed' ? { ...batch, exit: { ...exit, outOfMemory: true } } : batch;
  };

  const processCalls: Pick<Guest, 'spawn' | 'exec' | 'read'> = {
    spawn: async (request, id) => plain.spawn(lacks('terminal-setup') ? await prepare(request) : request, id),
    async exec(id, request, waitMs) {
      return withCause(id, await plain.exec(id, lacks('terminal-setup') ? await prepare(request) : request, waitMs));
    },
    async read(id, after, waitMs) {
      const reader = lacks('background-children') && isExecId(id) ? exitDetector : plain;
      return withCause(id, await reader.read(id, after, waitMs));
    },
  };
  return Object.assign(client, processCalls, fileFallbacks(plain, lacks, flush));
}
