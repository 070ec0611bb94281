import { z } from 'zod';
import { queryInteger } from './common.ts';
import { commandFields, OutOfMemory } from './exec.ts';

export const SignalName = z.enum([
  'SIGHUP',
  'SIGINT',
  'SIGQUIT',
  'SIGKILL',
  'SIGTERM',
  'SIGUSR1',
  'SIGUSR2',
  'SIGWINCH',
]);
export type SignalName = z.infer<typeof SignalName>;

export const OutputStream = z.enum(['stdout', 'stderr', 'pty']);
export type OutputStream = z.infer<typeof OutputStream>;

export const ProcessId = z.string().regex(/^(proc|pty)_[A-Za-z0-9_-]{22}$/, 'must be a process id');

export const ProcessDetails = z
  .object({
    process_id: ProcessId,
    kind: z.enum(['process', 'pty']),
    cmd: z.string(),
    args: z.array(z.string()).optional(),
    cwd: z.string(),
    pid: z.int(),
    state: z.enum(['starting', 'running', 'terminating', 'exited', 'failed']),
    leader_exited: z.boolean(),
    tree_exited: z.boolean(),
    created_at: z.iso.datetime(),
    finished_at: z.iso.datetime().nullable(),
    exit_code: z.int().nullable(),
    signal: z.string().optional(),
    timed_out: z.boolean().optional(),
    out_of_memory: OutOfMemory,
    foreground: z.object({ pid: z.int(), cmd: z.string(), args: z.array(z.string()).optional() }).optional(),
    output: z.object({ oldest_seq: z.int(), newest_seq: z.int(), bytes: z.int() }),
  })
  .meta({ id: 'Process' });
export type ProcessDetails = z.infer<typeof ProcessDetails>;

const TerminalSide = z.int().min(1).max(65535);

export const StartProcess = z
  .strictObject({
    ...commandFields,
    cmd: commandFields.cmd.optional(),
    pty: z.strictObject({ rows: TerminalSide.default(24), cols: TerminalSide.default(80) }).optional(),
  })
  .refine(({ cmd, pty }) => cmd || pty, { path: ['cmd'], error: 'is required unless "pty" is set' })
  .meta({ id: 'StartProcess' });

export const ProcessInput = z.strictObject({ data_base64: z.base64('must be base64') });
export const ResizeTerminal = z.strictObject({ rows: TerminalSide, cols: TerminalSide });
export const SignalProcess = z.strictObject({ signal: SignalName });

export const TerminateQuery = z.object({ grace_ms: queryInteger(0, 60_000).prefault('1000') });
export const ConnectQuery = z.object({ after: queryInteger(0, Number.MAX_SAFE_INTEGER).prefault('0') });
export const WaitQuery = z.object({
  scope: z.enum(['leader', 'tree']).default('leader'),
  timeout_ms: queryInteger(0, 30_000).prefault('30000'),
});

/** One line of `connect`. The last is `exit` or `error`. */
export const ProcessFrame = z
  .discriminatedUnion('type', [
    z.object({ type: z.literal('data'), seq: z.int(), stream: OutputStream, data_base64: z.string() }),
    z.object({ type: z.literal('heartbeat') }),
    z.object({
      type: z.literal('exit'),
      exit_code: z.int().optional(),
      signal: z.string().optional(),
      timed_out: z.boolean().optional(),
      out_of_memory: OutOfMemory,
    }),
    z.object({
      type: z.literal('error'),
      error: z.string(),
      process_id: ProcessId.optional(),
      offset: z.int().optional().describe('Pass it as `after` to get exactly the rest.'),
    }),
  ])
  .meta({ id: 'ProcessFrame' });
export type ProcessFrame = z.infer<typeof ProcessFrame>;
