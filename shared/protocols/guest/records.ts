// How a guest describes its processes and files. The host checks each record, and the API shows it as it is.
import { z } from 'zod';

export const OutOfMemory = z
  .boolean()
  .optional()
  .describe('The kernel killed the command, or a process that it started, for lack of memory.');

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

export const FileEntry = z
  .object({
    name: z.string(),
    path: z.string(),
    type: z.enum(['file', 'directory', 'symlink', 'other']),
    size: z.int(),
    mode: z.string().regex(/^[0-7]{4}$/),
    uid: z.int(),
    gid: z.int(),
    modified_at: z.iso.datetime(),
    link_target: z.string().optional(),
  })
  .meta({ id: 'FileEntry' });
export type FileEntry = z.infer<typeof FileEntry>;
