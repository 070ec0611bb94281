import { statSync } from 'node:fs';
import { join } from 'node:path';
import { MIB, SECOND_MS } from '../../shared/units.ts';
import { Program, type ProgramSpec } from './program.ts';

export type ServiceKind = 'dynamodb' | 'sqs' | 's3';

/** The file in which the queue service or the bucket service keeps everything. */
export const SQLITE_FILE = 'fauxqs.db';

/** A start may have to rewrite that file, which even a slow disk does faster than this. */
const REWRITE_MIN_BYTES_PER_SECOND = 2 * MIB;
const SLOW_START_MS = 20 * SECOND_MS;

export function socketPath(runDir: string, kind: ServiceKind): string {
  return join(runDir, `${kind}.sock`);
}

/** Starts one embedded service. Each has a process of its own, because their disk work is synchronous. */
export async function startEmbedded(
  kind: ServiceKind,
  folders: { dataDir: string; runDir: string; logDir: string },
  hooks: Pick<ProgramSpec, 'onReady' | 'onTrouble'> = {},
): Promise<Program> {
  const dataDir = join(folders.dataDir, kind);
  const label = `embedded ${kind} service`;
  const fileBytes = statSync(join(dataDir, SQLITE_FILE), { throwIfNoEntry: false })?.size ?? 0;
  const stillStarting = `The ${label} is still starting. After an upgrade it may first rewrite its data.`;
  const timer = setTimeout(() => fileBytes > 0 && hooks.onTrouble?.(stillStarting), SLOW_START_MS);
  const program = await Program.start({
    name: 'embedded-service',
    label,
    args: [kind, dataDir, socketPath(folders.runDir, kind)],
    logFile: join(folders.logDir, `${kind}.log`),
    extraStartMs: (fileBytes / REWRITE_MIN_BYTES_PER_SECOND) * SECOND_MS,
    ...hooks,
  }).finally(() => clearTimeout(timer));
  if (program.ready.warning) hooks.onTrouble?.(String(program.ready.warning));
  return program;
}
