import { chownSync } from 'node:fs';
import { join } from 'node:path';
import { EDGE_UID } from '../../cli/serve/serve.ts';
import { socketPath, startEmbedded } from '../../cli/up/embedded.ts';
import type { ServiceAddress } from '../../shared/aws/clients.ts';
import type { Undo } from '../../shared/undo.ts';
import { FIRST_BYTE_MS, type Traffic } from './shape.ts';
import { startShaper } from './shaper.ts';

/** The embedded table or queues, behind the proxy that slows them down. */
export interface FarService {
  far: ServiceAddress;
  /** Past the proxy, for setting up what is not measured. */
  near: ServiceAddress;
  traffic(): Promise<Traffic>;
}

export async function startFarService(
  kind: 'dynamodb' | 'sqs',
  folders: { dataDir: string; runDir: string; logDir: string },
  undo: Undo,
): Promise<FarService> {
  const program = await startEmbedded(kind, folders);
  undo.add(() => program.stop());
  const [near, far] = [socketPath(folders.runDir, kind), join(folders.runDir, `far-${kind}.sock`)];
  const route = { listen: { path: far }, server: { path: near }, firstByteMs: FIRST_BYTE_MS[kind] };
  const { traffic } = await startShaper(route, undo);
  // The API gives up root.
  chownSync(far, EDGE_UID, 0);
  const at = (path: string): ServiceAddress => ({ region: 'us-east-1', endpoint: `unix:${path}` });
  return { far: at(far), near: at(near), traffic };
}
